"""The routes that tell how the cluster is."""

from collections.abc import Mapping

from starlette.requests import Request
from starlette.responses import Response

from protocol.errors import RequestError
from router.api.formats import Json
from router.api.responses import json_response
from router.control_plane import ControlPlane
from router.dispatcher import Dispatcher
from router.fleet.worker_view import WorkerView


class StatusRoutes:
    def __init__(
        self, dispatcher: Dispatcher, roles: Mapping[str, str], control_plane: ControlPlane
    ) -> None:
        self._dispatcher = dispatcher
        self._roles = roles
        self._control_plane = control_plane

    async def cluster(self, _request: Request) -> Response:
        routers = await self._control_plane.routers()
        workers = [_describe(worker) for _, worker in sorted(self._dispatcher.workers.items())]
        pools = [self._describe_pool(name, role) for name, role in self._roles.items()]
        return json_response({"workers": workers, "routers": routers, "pools": pools})

    async def health(self, _request: Request) -> Response:
        return json_response({"status": "ok"})

    async def ready(self, _request: Request) -> Response:
        """One worker of either role can serve a request."""
        if not self._dispatcher.fleet.ready_workers:
            raise RequestError("no worker is ready", status=503, code="not_ready")
        return json_response({"status": "ready", "workers": len(self._dispatcher.workers)})

    def _describe_pool(self, name: str, role: str) -> Json:
        groups = self._dispatcher.fleet.groups.values()
        ready = sum(len(group.ready) for group in groups if group.hello.pool == name)
        target = self._control_plane.scaling().targets.get(name)
        least = target.min_replicas if target else 1
        return {
            "name": name,
            "role": role,
            "state": "ready" if ready >= least else "degraded" if ready else "down",
            "ready_workers": ready,
        }


def _describe(worker: WorkerView) -> Json:
    hello, load = worker.hello, worker.report
    return {
        "id": worker.id,
        "pool": hello.pool,
        "role": hello.role,
        "engine": hello.layout.engine,
        "state": worker.state,
        "node": hello.node,
        "pid": hello.pid,
        "active_requests": worker.requests,
        "used_blocks": load.used_blocks,
        "cached_blocks": load.cached_blocks,
        "total_blocks": hello.total_blocks,
        "leases": load.leases,
        "computed_prompt_tokens": load.computed_prompt_tokens,
        "preemptions": load.preemptions,
        "received_bytes": load.received_bytes,
        "copy_s": load.copy_s,
    }
