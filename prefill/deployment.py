"""A prefill pool as a Ray Serve deployment."""

from collections.abc import Callable
from functools import partial

from ray import get_runtime_context, kill, serve
from ray.util import get_node_ip_address

from prefill.role import PrefillRole
from protocol.registry import Registry
from protocol.rpc import Access
from worker.replica import WorkerReplica, set_cpu_threads
from worker.server import WorkerSpec


@serve.deployment
class PrefillDeployment(WorkerReplica):
    async def __init__(  # type: ignore[misc]
        self,
        spec: WorkerSpec,
        get_access: Callable[[], Access],
        open_registry: Callable[[str], Registry],
        cpu_threads: int,
    ) -> None:
        set_cpu_threads(cpu_threads)
        registry = open_registry(serve.get_replica_context().app_name)
        end = partial(kill, get_runtime_context().current_actor)
        await self.start(spec, PrefillRole(), get_node_ip_address(), get_access(), registry, end)
