"""The routes that tell how the cluster is."""

from collections.abc import Awaitable, Callable, Mapping

from starlette.requests import Request
from starlette.responses import Response

from protocol.errors import RequestError
from router.api.formats import Json
from router.api.responses import json_response
from router.dispatcher import Dispatcher
from router.fleet.worker_view import WorkerView
from router.settings import PoolSize


class StatusRoutes:
    def __init__(
        self,
        dispatcher: Dispatcher,
        pools: Mapping[str, PoolSize],
        list_routers: Callable[[], Awaitable[list[Json]]],
    ) -> None:
        self._dispatcher = dispatcher
        self._pools = pools
        self._list_routers = list_routers

    async def cluster(self, _request: Request) -> Response:
        routers = await self._list_routers()
        workers = [_describe(worker) for _, worker in sorted(self._dispatcher.workers.items())]
        pools = [self._describe_pool(name, size) for name, size in self._pools.items()]
        return json_response({"workers": workers, "routers": routers, "pools": pools})

    async def health(self, _request: Request) -> Response:
        return json_response({"status": "ok"})

    async def ready(self, _request: Request) -> Response:
        """One worker of either role can serve a request."""
        if not self._dispatcher.fleet.ready_workers:
            raise RequestError("no worker is ready", status=503, code="not_ready")
        return json_response({"status": "ready", "workers": len(self._dispatcher.workers)})

    def _describe_pool(self, name: str, size: PoolSize) -> Json:
        groups = self._dispatcher.fleet.groups.values()
        ready = sum(len(group.ready) for group in groups if group.hello.pool == name)
        return {
            "name": name,
            "role": size.role,
            "state": "ready" if ready >= size.min_replicas else "degraded" if ready else "down",
            "ready_workers": ready,
            "min_replicas": size.min_replicas,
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
