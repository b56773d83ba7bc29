"""The routes that tell how the cluster is."""

import time
from dataclasses import asdict
from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from protocol.errors import RequestError
from router.control.interface import ControlPlane
from router.control.pools import ROUTERS, PoolStatus, StartUp, pool_statuses
from router.dispatch.dispatcher import Dispatcher
from router.fleet.departures import Departure
from router.fleet.worker_view import WorkerView
from router.generation.options import Json
from router.http.endpoint import Operation
from router.http.responses import json_response
from router.http.shutdown import Shutdown
from router.settings import RouterSpec

_UNKNOWN_TARGET = {
    "min_replicas": None,
    "max_replicas": None,
    "wanted_replicas": None,
    "reason": "",
    "problem": "",
}


class StatusRoutes:
    def __init__(
        self,
        spec: RouterSpec,
        dispatcher: Dispatcher,
        control_plane: ControlPlane,
        shutdown: Shutdown,
    ) -> None:
        self._shutdown = shutdown
        self._spec = spec
        self._dispatcher = dispatcher
        self._control_plane = control_plane
        self._start_up = StartUp(dispatcher.fleet)

    def operations(self) -> list[Operation]:
        get = partial(Operation, "GET", access="anyone")
        return [
            get("/health", "Whether the router lives", self.health),
            get("/ready", "Whether requests can be served", self.ready),
            get("/v1/cluster", "The routers and workers", self.cluster, access="admin"),
        ]

    async def cluster(self, _request: Request) -> Response:
        routers = await self._control_plane.routers()
        scaling = self._control_plane.scaling()
        pools = pool_statuses(self._spec.pools, self._dispatcher.fleet, scaling)
        router_pool = PoolStatus(ROUTERS, ROUTERS, len(routers), scaling.targets.get(ROUTERS))
        return json_response(
            {
                "model": self._spec.served_name,
                "workers": [
                    _describe(each) for _, each in sorted(self._dispatcher.workers.items())
                ],
                "departed_workers": [
                    _describe_departure(*each)
                    for each in self._dispatcher.fleet.departures.recent()
                ],
                "routers": routers,
                "pools": [self._describe_pool(pool, "ready_workers") for pool in pools],
                "router_pool": self._describe_pool(router_pool, "ready_routers"),
                "decisions": scaling.decisions,
            }
        )

    async def health(self, _request: Request) -> Response:
        return json_response({"status": "ok"})

    async def ready(self, _request: Request) -> Response:
        self.check_ready()
        workers = self._dispatcher.fleet.compatible_workers
        return json_response({"status": "ready", "workers": workers})

    def check_ready(self) -> None:
        """Raises RequestError if no request can be served. One worker of either role is enough."""
        self._shutdown.refuse_if_begun()
        fleet = self._dispatcher.fleet
        if not fleet.ready_workers:
            raise RequestError(fleet.explain_unready(), status=503, code="not_ready")

    def _describe_pool(self, pool: PoolStatus, ready_key: str) -> Json:
        return {
            "name": pool.name,
            "role": pool.role,
            "state": pool.state,
            "starting": self._start_up.is_starting(pool),
            ready_key: pool.ready_replicas,
            **(asdict(pool.target) if pool.target else _UNKNOWN_TARGET),
        }


def _describe_departure(departure: Departure, age_s: float) -> Json:
    hello = departure.hello
    return {
        "id": hello.worker_id,
        "pool": hello.pool,
        "role": hello.role,
        "state": departure.state,
        "node": hello.node,
        "pid": hello.pid,
        "unix_time_s": round(time.time() - age_s, 3),
    }


def _describe(worker: WorkerView) -> Json:
    hello, load = worker.hello, worker.report
    return {
        "id": worker.id,
        "pool": hello.pool,
        "role": hello.role,
        "engine": hello.layout.engine,
        "revision": hello.layout.revision or None,
        "state": worker.state,
        "problem": worker.mismatch,
        "node": hello.node,
        "pid": hello.pid,
        "active_requests": worker.requests,
        "queued_tokens": worker.queued_tokens,
        "used_blocks": load.used_blocks,
        "cached_blocks": load.cached_blocks,
        "total_blocks": hello.total_blocks,
        "host_blocks": load.host_blocks,
        "loaded_adapters": list(load.loaded_adapters),
        "leases": load.leases,
        "computed_prompt_tokens": load.computed_prompt_tokens,
        "preemptions": load.preemptions,
        "received_bytes": load.received_bytes,
        "copy_s": load.copy_s,
        "slow_transports": [each.transport for each in load.transfers if each.is_slow],
    }
