"""The text that Prometheus scrapes."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from router.control.interface import ControlPlane
from router.control.pools import pool_statuses
from router.dispatch.dispatcher import Dispatcher
from router.observability.metrics.counts import Counts
from router.observability.metrics.families import gauge
from router.observability.metrics.own import request_metrics, tenant_metrics, waiting_metrics
from router.observability.metrics.shared import pool_metrics, worker_metrics
from router.settings import RouterSpec
from router.tenants.tenant import Tenant

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@dataclass(frozen=True)
class Exposition:
    spec: RouterSpec
    dispatcher: Dispatcher
    control_plane: ControlPlane
    counts: Counts
    tenants: Sequence[Tenant]

    async def render(self) -> bytes:
        """Values are read here, where they are written. Streams need not wait for the text."""
        return await asyncio.to_thread(generate_latest, _Collected(self._collect()))

    def _collect(self) -> Iterator[Metric]:
        dispatcher, scaling = self.dispatcher, self.control_plane.scaling()
        yield from request_metrics(self.counts)
        yield from waiting_metrics(dispatcher)
        yield from tenant_metrics(self.tenants)
        yield from worker_metrics(dispatcher.workers.values())
        yield from pool_metrics(pool_statuses(self.spec.pools, dispatcher.fleet, scaling), scaling)
        ttft_ms = self.spec.slo.ttft_ms
        yield gauge(
            "first_token_objective_seconds",
            "The configuration's slo.ttft_ms, if it is set.",
            [],
            {(): ttft_ms / 1e3} if ttft_ms else {},
        )


class _Collected(Collector):
    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = list(metrics)

    def collect(self) -> Iterable[Metric]:
        return self._metrics
