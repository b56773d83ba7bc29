"""A `role: auto` pool as a Ray Serve deployment. It is here because it needs both roles."""

from collections.abc import Callable
from functools import partial

from ray import get_runtime_context, kill, serve
from ray.util import get_node_ip_address

from cluster.config.blueprint import ROLES
from protocol.registry import Registry
from protocol.rpc import Access
from worker.replica import WorkerReplica, set_cpu_threads
from worker.role_requests import follow_role_requests
from worker.server import WorkerSpec


@serve.deployment
class AutoRoleDeployment(WorkerReplica):
    async def __init__(  # type: ignore[misc]
        self,
        spec: WorkerSpec,
        get_access: Callable[[], Access],
        open_registry: Callable[[str], Registry],
        cpu_threads: int,
    ) -> None:
        set_cpu_threads(cpu_threads)
        registry = open_registry(serve.get_replica_context().app_name)
        role = ROLES[spec.engine.pool.first_role]
        end = partial(kill, get_runtime_context().current_actor)
        await self.start(spec, role, get_node_ip_address(), get_access(), registry, end)
        self.run_until_stopped(lambda worker: follow_role_requests(registry, worker, ROLES))
