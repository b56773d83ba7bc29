"""The router as a Ray Serve deployment. Ray carries addresses and load, but never tokens."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from ray import serve
from ray.util import get_node_ip_address
from starlette.applications import Starlette
from starlette.routing import Router

from protocol.live import follow
from protocol.logs import log_to_stderr
from protocol.registry import Registry
from protocol.rpc import Access
from protocol.watchdog import Watchdog
from router.control.client import ControlPlaneClient, ControlPlaneSpec
from router.live_settings import LiveSettings
from router.server import RouterServer
from router.settings import HttpsSettings, RoutingSpec
from router.tenants.sharing import SharedLimits

# Serve calls `_built_app` after the constructor, with no argument. Ray 2.55 has no other way.
_apps: list[Any] = []


def _keep_app(routes: Router) -> None:
    # Ray 2.55 adds exception handlers, which only a whole application takes.
    app = Starlette()
    app.router = routes
    _apps.append(app)


def _built_app() -> Any:
    return _apps[-1]


@serve.deployment
@serve.ingress(_built_app)
class RouterDeployment:
    _stopping = False

    async def __init__(  # type: ignore[misc]
        self,
        routing: RoutingSpec,
        get_access: Callable[[], Access],
        open_registry: Callable[[str], Registry],
        read_serve_messages: Callable[[str], dict[str, str]],
        announce_https: Callable[[HttpsSettings | None], None],
        control_spec: ControlPlaneSpec,
        _pools: list[Any],
    ) -> None:
        """The pools are arguments only so that Serve deploys them."""
        spec = routing.shared
        log_to_stderr(spec.telemetry)
        watchdog = Watchdog("a router", spec.telemetry)
        await asyncio.to_thread(announce_https, spec.settings.https)
        context = serve.get_replica_context()
        serve_messages = partial(read_serve_messages, context.app_name)
        registry = open_registry(context.app_name)
        control_plane = ControlPlaneClient(registry, control_spec, serve_messages)
        # Serve still hands out the tenants that the deployment's first replicas had.
        if text := await asyncio.to_thread(registry.notice, "settings"):
            routing = LiveSettings.decode(text).over(routing)
        server = RouterServer(routing, get_access(), control_plane)
        identity = await server.start(
            f"router-{context.replica_id.unique_id}", get_node_ip_address()
        )
        await control_plane.start(identity, server.models)
        control_plane.on_shutdown(server.shutdown.drain)
        self._control_plane, self._server = control_plane, server
        limits = SharedLimits(identity["id"], server.directory.tenants, registry)
        await limits.exchange()
        self._loops = [
            asyncio.create_task(follow(registry, "settings", identity["id"], self._take_settings)),
            asyncio.create_task(limits.keep_exchanging()),
        ]
        watchdog.start_heartbeats()
        _keep_app(server.app)
        # Serve starts its HTTP server when this returns.
        server.fast_path.install()

    async def reconfigure(self, autoscaling: dict[str, Any]) -> None:
        """Serve calls this with the `user_config`, which can change without a restart."""
        await asyncio.to_thread(self._control_plane.publish_rules, autoscaling)

    async def check_health(self) -> None:
        # A restarted controller forgets which replicas it was stopping, and would count this one
        # as running for ever.
        if self._stopping:
            raise RuntimeError("this router is shutting down")

    async def __del__(self) -> None:
        self._stopping = True
        if hasattr(self, "_loops"):
            await self._server.drain()
            for task in self._loops:
                task.cancel()
            await asyncio.wait(self._loops)
            await self._control_plane.close()
            await self._server.close()

    async def _take_settings(self, text: bytes) -> None:
        self._server.update(LiveSettings.decode(text))
