"""A router's last few minutes, so that the status page needs no Prometheus."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence

import msgspec

from router.dispatch.dispatcher import Dispatcher
from router.dispatch.request_state import Trace
from router.observability.metrics.counts import Counts
from router.tenants.tenant import Tenant

SLOT_S = 2
KEPT_S = 600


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
    # A router of an earlier release does not send it.
    hand_offs: list[tuple[float, Trace]] = []


class History:
    """Build it on the event loop that is to run it."""

    def __init__(self, counts: Counts, tenants: Sequence[Tenant], dispatcher: Dispatcher) -> None:
        self._counts = counts
        self._tenants = tenants
        self._dispatcher = dispatcher
        self._slots: deque[Slot] = deque(maxlen=KEPT_S // SLOT_S)
        self._totals, self._buckets = self._read()
        self._schedule()

    def recent(self, seconds: int) -> Recent:
        since_unix_s = time.time() - seconds
        return Recent(
            [slot for slot in self._slots if slot.end_unix_s > since_unix_s],
            list(self._counts.latest_paths),
            self._dispatcher.waiting_requests,
            self._dispatcher.waiting_tokens,
            list(self._counts.latest_hand_offs),
        )

    def close_slot(self, end_unix_s: int) -> None:
        totals, buckets = self._read()
        added = {name: total - self._totals[name] for name, total in totals.items()}
        observed = {name: _growth(self._buckets[name], counts) for name, counts in buckets.items()}
        self._slots.append(Slot(end_unix_s, added, observed))
        self._totals, self._buckets = totals, buckets

    def close(self) -> None:
        self._timer.cancel()

    def _schedule(self) -> None:
        left_s = SLOT_S - time.time() % SLOT_S
        self._timer = asyncio.get_running_loop().call_later(left_s, self._tick)

    def _tick(self) -> None:
        # A timer that is a little early runs twice, and slots with one end are added up.
        self.close_slot(SLOT_S * round(time.time() / SLOT_S))
        self._schedule()

    def _read(self) -> tuple[dict[str, int], dict[str, list[int]]]:
        counts = self._counts
        totals = {
            "split": counts.split_sequences,
            "local": counts.local_sequences,
            "migrations": counts.migrations,
            "refusals": sum(counts.refusals.values()),
            "failures": counts.failures,
        }
        for name in ("prompt_tokens", "cached_tokens", "completion_tokens"):
            totals[name] = sum(getattr(tenant.usage, name) for tenant in self._tenants)
        transfer = [0] * len(counts.queue.counts)
        for each in counts.transfer.values():
            transfer = [ours + theirs for ours, theirs in zip(transfer, each.counts, strict=True)]
        return totals, {
            "first_token": counts.first_token.counts.copy(),
            "inter_token": counts.inter_token.counts.copy(),
            "queue": counts.queue.counts.copy(),
            "transfer": transfer,
        }


def _growth(before: list[int], after: list[int]) -> dict[int, int]:
    pairs = enumerate(zip(before, after, strict=True))
    return {bucket: new - old for bucket, (old, new) in pairs if new != old}
