"""A router's last few minutes, so that the status page needs no Prometheus."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from functools import partial

import msgspec

from router.dispatch.request_state import Trace
from router.observability.metrics.counts import Counts
from router.observability.metrics.histogram import Histogram
from router.served_model import ServedModel
from router.tenants.tenant import Tenant

SLOT_S = 2
SUMMARY_S = 60
KEPT_S = 600
_TOKEN_TOTALS = ("prompt_tokens", "cached_tokens", "completion_tokens")


class Slot(msgspec.Struct):
    """What happened in `SLOT_S` seconds. They are cut by the wall clock, alike on every router."""

    end_unix_s: int
    totals: dict[str, int]
    # The counts of the buckets that have any.
    histograms: dict[str, dict[int, int]]


class Recent(msgspec.Struct):
    """What one router tells another."""

    slots: list[Slot]
    paths: list[tuple[float, Trace]]
    waiting_requests: int
    waiting_tokens: int
    # A router of an earlier release sends neither of these.
    hand_offs: list[tuple[float, Trace]] = []
    # Each model's own slots, for the last minute only.
    models: dict[str, list[Slot]] = {}


# Running totals, and the counts in each histogram's buckets.
_Reading = tuple[dict[str, int], dict[str, list[int]]]


class _Series:
    def __init__(self, read: Callable[[], _Reading], kept_s: int) -> None:
        self._read = read
        self._slots: deque[Slot] = deque(maxlen=kept_s // SLOT_S)
        self._totals, self._buckets = read()

    def since(self, unix_s: float) -> list[Slot]:
        return [slot for slot in self._slots if slot.end_unix_s > unix_s]

    def close_slot(self, end_unix_s: int) -> None:
        totals, buckets = self._read()
        added = {name: total - self._totals[name] for name, total in totals.items()}
        observed = {name: _growth(self._buckets[name], counts) for name, counts in buckets.items()}
        self._slots.append(Slot(end_unix_s, added, observed))
        self._totals, self._buckets = totals, buckets


class History:
    """Build it on the event loop that is to run it."""

    def __init__(
        self, counts: Counts, tenants: Sequence[Tenant], models: Sequence[ServedModel]
    ) -> None:
        """`counts` is for the requests that reach no model, and may be the only model's own."""
        self._counts = {counts, *(each.counts for each in models)}
        self._tenants = tenants
        self._models = models
        self._whole = _Series(self._read, KEPT_S)
        self._by_model = {m.name: _Series(partial(_read_model, m), SUMMARY_S) for m in models}
        self._schedule()

    def recent(self, seconds: int) -> Recent:
        since_unix_s = time.time() - seconds
        return Recent(
            self._whole.since(since_unix_s),
            [path for each in self._counts for path in each.latest_paths],
            sum(each.dispatcher.waiting_requests for each in self._models),
            sum(each.dispatcher.waiting_tokens for each in self._models),
            [path for each in self._counts for path in each.latest_hand_offs],
            {name: series.since(since_unix_s) for name, series in self._by_model.items()},
        )

    def close_slot(self, end_unix_s: int) -> None:
        for series in (self._whole, *self._by_model.values()):
            series.close_slot(end_unix_s)

    def close(self) -> None:
        self._timer.cancel()

    def _schedule(self) -> None:
        left_s = SLOT_S - time.time() % SLOT_S
        self._timer = asyncio.get_running_loop().call_later(left_s, self._tick)

    def _tick(self) -> None:
        # A timer that is a little early runs twice, and slots with one end are added up.
        self.close_slot(SLOT_S * round(time.time() / SLOT_S))
        self._schedule()

    def _read(self) -> _Reading:
        totals = _totals(self._counts)
        # Unlike a model's, a tenant's usage grows with each token of a reply that has not ended.
        for name in _TOKEN_TOTALS:
            totals[name] = sum(getattr(tenant.usage, name) for tenant in self._tenants)
        return totals, _buckets(self._counts)


def _read_model(model: ServedModel) -> _Reading:
    return _totals([model.counts]), _buckets([model.counts])


def _totals(counts: Collection[Counts]) -> dict[str, int]:
    return {
        "split": sum(each.split_sequences for each in counts),
        "local": sum(each.local_sequences for each in counts),
        "migrations": sum(each.migrations for each in counts),
        "refusals": sum(sum(each.refusals.values()) for each in counts),
        "failures": sum(each.failures for each in counts),
    } | {name: sum(getattr(each.usage, name) for each in counts) for name in _TOKEN_TOTALS}


def _buckets(counts: Collection[Counts]) -> dict[str, list[int]]:
    histograms = {
        "first_token": [each.first_token for each in counts],
        "inter_token": [each.inter_token for each in counts],
        "queue": [each.queue for each in counts],
        "transfer": [Histogram(), *(one for each in counts for one in each.transfer.values())],
    }
    return {
        name: list(map(sum, zip(*(each.counts for each in group), strict=True)))
        for name, group in histograms.items()
    }


def _growth(before: list[int], after: list[int]) -> dict[int, int]:
    pairs = enumerate(zip(before, after, strict=True))
    return {bucket: new - old for bucket, (old, new) in pairs if new != old}
