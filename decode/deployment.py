"""A decode pool as a Ray Serve deployment."""

from collections.abc import Callable

from ray import serve
from ray.util import get_node_ip_address

from decode.role import DecodeRole
from protocol.rpc import Access
from worker.replica import WorkerReplica
from worker.server import WorkerSpec


@serve.deployment
class DecodeDeployment(WorkerReplica):
    async def __init__(self, spec: WorkerSpec, get_access: Callable[[], Access]) -> None:  # type: ignore[misc]
        await self.start(spec, DecodeRole(), get_node_ip_address(), get_access())
