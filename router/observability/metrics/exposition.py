"""The text that Prometheus scrapes."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from router.control.interface import ControlPlane
from router.control.pools import PoolStatus, pool_statuses
from router.model_directory import ModelDirectory
from router.observability.metrics.counts import Counts
from router.observability.metrics.families import gauge, labelled, merged
from router.observability.metrics.models import model_metrics
from router.observability.metrics.own import (
    outcome_metrics,
    sequence_metrics,
    tenant_metrics,
    waiting_metrics,
)
from router.observability.metrics.shared import pool_metrics, target_metrics, worker_metrics
from router.served_model import ServedModel
from router.tenants.tenant import Tenant

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@dataclass(frozen=True)
class Exposition:
    models: ModelDirectory
    control_plane: ControlPlane
    # Of the requests that reached no model.
    counts: Counts
    tenants: Sequence[Tenant]

    async def render(self) -> bytes:
        """Values are read here, where they are written. Streams need not wait for the text."""
        return await asyncio.to_thread(generate_latest, _Collected(self._collect()))

    def _collect(self) -> Iterator[Metric]:
        scaling = self.control_plane.scaling()
        for model in self.models:
            pools = pool_statuses(model.spec.pools, model.dispatcher.fleet, scaling)
            families = _of_model(model, pools)
            if self.models.spec.lists_models:
                families = chain(families, model_metrics(model, pools, self.models.traffic))
                families = labelled(families, model=model.name)
            yield from families
        if self.models.spec.lists_models:
            yield from labelled(outcome_metrics(self.counts), model="")
        yield from tenant_metrics(self.tenants)
        of_models = {pool for model in self.models for pool in model.spec.pools}
        yield from target_metrics({n: t for n, t in scaling.targets.items() if n not in of_models})


def _of_model(model: ServedModel, pools: Sequence[PoolStatus]) -> Iterator[Metric]:
    yield from outcome_metrics(model.counts)
    yield from sequence_metrics(model.counts)
    yield from waiting_metrics(model.dispatcher)
    yield from worker_metrics(model.dispatcher.workers.values())
    yield from pool_metrics(pools)
    yield from target_metrics({pool.name: pool.target for pool in pools if pool.target})
    ttft_ms = model.spec.slo.ttft_ms
    yield gauge(
        "first_token_objective_seconds",
        "The configuration's slo.ttft_ms, if it is set.",
        [],
        {(): ttft_ms / 1e3} if ttft_ms else {},
    )


class _Collected(Collector):
    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = merged(metrics)

    def collect(self) -> Iterable[Metric]:
        return self._metrics
