"""The routes that tell how the cluster is."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from protocol.errors import RequestError
from router.control.interface import ControlPlane
from router.control.model_state import model_state
from router.control.pools import ROUTERS, PoolStatus, StartUp, pool_statuses
from router.fleet.departures import Departure
from router.fleet.worker_view import WorkerView
from router.generation.options import Json
from router.http.endpoint import Operation
from router.http.responses import json_response
from router.http.shutdown import Shutdown
from router.model_directory import ModelDirectory
from router.served_model import ServedModel

_UNKNOWN_TARGET = {
    "min_replicas": None,
    "max_replicas": None,
    "wanted_replicas": None,
    "reason": "",
    "problem": "",
}


class StatusRoutes:
    def __init__(
        self, models: ModelDirectory, control_plane: ControlPlane, shutdown: Shutdown
    ) -> None:
        self._shutdown = shutdown
        self._models = models
        self._control_plane = control_plane
        self._start_up = StartUp([each.dispatcher.fleet for each in models])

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
        router_pool = PoolStatus(ROUTERS, ROUTERS, len(routers), scaling.targets.get(ROUTERS))
        models: list[Json] = []
        workers: list[Json] = []
        departed: list[Json] = []
        pools: list[Json] = []
        for model in self._models:
            fleet, named = model.dispatcher.fleet, {"model": model.name}
            statuses = pool_statuses(model.spec.pools, fleet, scaling)
            is_starting = any(map(self._start_up.is_starting, statuses))
            models.append(_describe_model(model, statuses, is_starting=is_starting))
            workers += [_describe(each) | named for _, each in sorted(fleet.workers.items())]
            departed += [_describe_departure(*each) | named for each in fleet.departures.recent()]
            pools += [self._describe_pool(each, "ready_workers") | named for each in statuses]
        return json_response(
            {
                "model": self._models.spec.usual_name,
                "models": models,
                "traffic": self._models.traffic,
                "workers": workers,
                "departed_workers": sorted(departed, key=lambda each: -each["unix_time_s"]),
                "routers": routers,
                "pools": pools,
                "router_pool": self._describe_pool(router_pool, "ready_routers"),
                "decisions": scaling.decisions,
                "config_problems": self._control_plane.config_problems(),
                "role_changes": scaling.role_changes,
            }
        )

    async def health(self, _request: Request) -> Response:
        return json_response({"status": "ok"})

    async def ready(self, _request: Request) -> Response:
        return self.readiness(list(self._models))

    def readiness(self, models: Sequence[ServedModel]) -> Response:
        self.check_ready(models)
        workers = sum(each.dispatcher.fleet.compatible_workers for each in models)
        return json_response({"status": "ready", "workers": workers})

    def check_ready(self, models: Sequence[ServedModel] | None = None) -> None:
        """Raises RequestError if none of these models, or of all, can serve a request.

        One worker of either role is enough, and so is a model that a request would wake.
        """
        self._shutdown.refuse_if_begun()
        models = models or list(self._models)
        if not any(each.takes_requests for each in models):
            reason = models[0].dispatcher.fleet.explain_unready()
            raise RequestError(reason, status=503, code="not_ready")

    def _describe_pool(self, pool: PoolStatus, ready_key: str) -> Json:
        return {
            "name": pool.name,
            "role": pool.role,
            "state": pool.state,
            "starting": self._start_up.is_starting(pool),
            ready_key: pool.ready_replicas,
            **(asdict(pool.target) if pool.target else _UNKNOWN_TARGET),
        }


def _describe_model(model: ServedModel, pools: Sequence[PoolStatus], *, is_starting: bool) -> Json:
    state, problem = model_state(model.load_error, pools)
    return {
        "name": model.name,
        "source": model.spec.model.name,
        "revision": model.spec.model.revision or None,
        "state": state,
        "starting": is_starting and state == "down",
        "problem": problem,
        "ready_workers": model.dispatcher.fleet.ready_workers,
        "pools": [pool.name for pool in pools],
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
