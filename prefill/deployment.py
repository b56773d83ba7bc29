"""A prefill pool as a Ray Serve deployment."""

from collections.abc import Callable

from ray import serve
from ray.util import get_node_ip_address

from prefill.role import PrefillRole
from protocol.rpc import Access
from worker.replica import WorkerReplica
from worker.server import WorkerSpec


@serve.deployment
class PrefillDeployment(WorkerReplica):
    async def __init__(self, spec: WorkerSpec, get_access: Callable[[], Access]) -> None:  # type: ignore[misc]
        await self.start(spec, PrefillRole(), get_node_ip_address(), get_access())
