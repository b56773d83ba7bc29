"""The router as a Ray Serve deployment. Serve carries addresses here, and never a token."""

import asyncio
from collections.abc import Callable
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle
from ray.util import get_node_ip_address

from protocol.logs import log, log_to_stderr
from protocol.rpc import Access
from router.api.formats import Json
from router.control_plane import Scaling
from router.server import RouterServer
from router.settings import RouterSpec

# How soon a new worker is used. A lost one is noticed at once, by its stream.
_DISCOVERY_INTERVAL_S = 1
_BROADCAST_TIMEOUT_S = 3


@serve.deployment
@serve.ingress()
class RouterDeployment:
    async def __init__(  # type: ignore[misc]
        self, spec: RouterSpec, get_access: Callable[[], Access], pools: list[DeploymentHandle[Any]]
    ) -> None:
        log_to_stderr(spec.telemetry)
        context = serve.get_replica_context()
        self._routers = serve.get_deployment_handle(context.deployment, context.app_name)
        self._server = RouterServer(spec, get_access(), self)
        router_id = f"router-{context.replica_id.unique_id}"
        self._identity = await self._server.start(router_id, get_node_ip_address())
        self._discovery = [asyncio.create_task(self._discover(pool)) for pool in pools]

    def __serve_build_asgi_app__(self) -> Any:
        return self._server.app

    async def identity(self) -> Json:
        return self._identity

    async def __del__(self) -> None:
        if hasattr(self, "_discovery"):
            for task in self._discovery:
                task.cancel()
            await self._server.close()

    async def _discover(self, pool: DeploymentHandle[Any]) -> None:
        while True:
            self._server.connections.connect(await _ask_all(pool, "address"))
            await asyncio.sleep(_DISCOVERY_INTERVAL_S)

    def scaling(self) -> Scaling:
        return Scaling()

    async def routers(self) -> list[Json]:
        others = await _ask_all(self._routers, "identity")
        return list({each["id"]: each for each in [*others, self._identity]}.values())


async def _ask_all(deployment: DeploymentHandle[Any], method: str) -> list[Any]:
    """The answers of those replicas that give one."""
    try:
        answers = await deployment.broadcast(method).results_async(
            timeout_s=_BROADCAST_TIMEOUT_S, return_exceptions=True
        )
    except Exception as error:  # no replica is up yet, or one is stuck
        log.debug("no answer from %s: %r", deployment.deployment_name, error)
        return []
    return [answer for answer in answers if not isinstance(answer, BaseException)]
