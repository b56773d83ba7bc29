"""A whole router, as an ASGI application. It knows nothing of Ray."""

import asyncio
import os
import time
from typing import TYPE_CHECKING

from protocol.logs import log
from protocol.rpc import Access
from router.api.admin.monitoring import MonitoringRoutes
from router.api.admin.status import StatusRoutes
from router.api.operations import all_operations
from router.api.triton.grpc_service import SERVICE, TritonService
from router.control.interface import ControlPlane
from router.generation.options import Json
from router.grpc.server import GrpcServer
from router.http.fast_path import FastPath
from router.http.handlers import Handlers
from router.http.open_files import open_files_warning, raise_open_files_limit
from router.http.routing import post_routing, routing
from router.http.shutdown import Shutdown
from router.live_settings import LiveSettings
from router.model_directory import ModelDirectory
from router.observability.metrics.counts import Counts
from router.observability.metrics.exposition import Exposition
from router.observability.metrics.history import History
from router.observability.metrics_server import MetricsServer
from router.observability.request_log import RequestLog
from router.served_model import ServedModel
from router.settings import RouterSpec, RoutingSpec
from router.tenants.directory import Directory, exposure_warning

if TYPE_CHECKING:
    from router.observability.tracing.spans import Tracing


class RouterServer:
    def __init__(
        self, routing_spec: RoutingSpec, access: Access, control_plane: ControlPlane
    ) -> None:
        spec = routing_spec.shared
        directory = Directory(spec.tenants, os.environ, time.monotonic, access.cache_secret)
        self.directory = directory
        if warning := exposure_warning(spec.settings.host, spec.tenants):
            log.warning(warning)
        if warning := open_files_warning(raise_open_files_limit()):
            log.warning(warning)
        self.models = models = ModelDirectory(routing_spec, access)
        # For the requests that reach no model. Without `models`, no label tells those apart.
        self.counts = counts = Counts() if routing_spec.lists_models else self.model.counts
        self.history = History(counts, directory.tenants, list(models))
        self._tracing = tracing = _tracing(spec)
        request_log = RequestLog(
            counts, tracing.record if tracing else None, access_log=spec.api.access_log
        )
        monitoring = MonitoringRoutes(
            Exposition(models, control_plane, counts, directory.tenants),
            self.history,
            control_plane,
            metrics_need_admin=spec.api.metrics_need_admin,
        )
        self.shutdown = Shutdown()
        status = StatusRoutes(models, control_plane, self.shutdown)
        self._handlers = handlers = Handlers(spec.api, is_shared=len(spec.tenants) > 1)
        operations = self.shutdown.guard(all_operations(models, handlers, status, monitoring))
        origins = spec.api.cors_origins
        self.app = routing(operations, directory, request_log, origins)
        self.fast_path = FastPath(post_routing(operations, directory, request_log, origins))
        self._metrics_server = MetricsServer(
            routing(monitoring.metrics_server_operations(), directory, request_log)
        )
        self._grpc_port = spec.settings.grpc_port
        self._grpc: GrpcServer | None = None
        if self._grpc_port is not None:
            service = TritonService(models, handlers, status)
            methods = service.methods(self.shutdown, directory, request_log)
            self._grpc = GrpcServer(SERVICE, methods, spec.api.client_timeout_s)
        self._first_port = spec.telemetry.metrics_port

    @property
    def model(self) -> ServedModel:
        """The first model, which is the only one of a file without `models`."""
        return next(iter(self.models))

    def update(self, settings: LiveSettings) -> None:
        """Requests that are under way go on. If it raises SetupError, nothing has changed."""
        self.directory.update(settings.tenants)
        before = self.models.spec.shared
        if before.tenants and (warning := exposure_warning(before.settings.host, settings.tenants)):
            log.warning(warning)
        self._handlers.set_shared(len(settings.tenants) > 1)
        self.models.update(settings.over(self.models.spec))

    async def start(self, router_id: str, node: str) -> Json:
        """Returns what other routers are to list of this one."""
        address = await self._metrics_server.open(node, self._first_port)
        identity = {"id": router_id, "node": node, "pid": os.getpid(), "metrics_address": address}
        if self._grpc is not None:
            # Each node's HAProxy listens on the port, and passes calls on to the address.
            identity |= {"grpc_port": self._grpc_port, "grpc_address": await self._grpc.open(node)}
        return identity

    async def drain(self) -> None:
        """Waits for the requests that Serve does not see, when it removes this router."""
        if self._grpc is not None:
            await self._grpc.drain()
        await self.fast_path.drain()

    async def close(self) -> None:
        if self._grpc is not None:
            await self._grpc.close()
        self.history.close()
        await self.models.close()
        self._metrics_server.close()
        if self._tracing is not None:
            await asyncio.to_thread(self._tracing.close)


def _tracing(spec: RouterSpec) -> "Tracing | None":
    if (endpoint := spec.telemetry.otlp_endpoint) is None:
        return None
    from router.observability.tracing.spans import Tracing

    return Tracing(endpoint, spec.telemetry.trace_sample_rate)
