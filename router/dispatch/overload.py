"""Decides from predicted latency whether to refuse a new request, so a refusal is immediate."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from router.fleet.group import Group
from router.fleet.worker_view import WorkerView
from router.placement.cost_model import turnover_s
from router.placement.route import Route
from router.settings import RouterSettings, SloSettings

# About 270 MB of waiting orders and their keys.
MAX_WAITING_TOKENS = 1 << 25
_LEAST_MAX_WAIT_S = 10
_MAX_WAIT_STEPS = 1000
# A burst makes a few requests late. Overload is this many late in a row, over at least this long.
_OVERLOAD_REQUESTS = 16
_OVERLOAD_S = 0.5
# Each router sees only its share of those requests, but needs to see at least this many.
_LEAST_OVERLOAD_REQUESTS = 4
# Refusing lets the queue shrink, so a request on time does not show that the overload is over.
_RECOVERY_S = 1.0


class OverloadDetector:
    def __init__(
        self, settings: RouterSettings, slo: SloSettings, clock: Callable[[], float]
    ) -> None:
        self._settings = settings
        self.slo = slo
        self._clock = clock
        # One pool can be overloaded while another is not.
        self._lateness: dict[Hashable, _Lateness] = {}

    def max_wait_s(self, worker: WorkerView | None) -> float:
        """The longest queueing delay allowed. The default grows with step time, to suit CPUs."""
        step_s = worker.step_costs.step_s if worker else 0
        default_s = max(_LEAST_MAX_WAIT_S, _MAX_WAIT_STEPS * step_s, (self.slo.ttft_ms or 0) / 1e3)
        return self._settings.max_wait_s or default_s

    def refuses(self, route: Route, hold_s: float, pools: Hashable) -> bool:
        """`pools` identifies the set of pools that could serve the request."""
        if route.least_wait_s + hold_s > self.max_wait_s(route.decode.worker):
            return True
        objective_s = self.slo.first_token_s(route.own_s)
        held_too_long = (
            hold_s > 0
            and objective_s is not None
            and hold_s + route.wait_s + route.own_s > objective_s
        )
        is_late = route.is_late or held_too_long
        if hold_s > 0 and not is_late:
            # The requests ahead of it will take that route first, so it is no sign of recovery.
            return False
        lateness = self._lateness.setdefault(pools, _Lateness())
        routers = max(1, route.decode.worker.report.routers)
        enough_requests = max(_LEAST_OVERLOAD_REQUESTS, _OVERLOAD_REQUESTS / routers)
        return lateness.is_overload(is_late, enough_requests, self._clock())


@dataclass(slots=True)
class _Lateness:
    # Consecutive requests that were predicted to be late.
    requests: int = 0
    since_s: float = 0
    overloaded_until_s: float = -1

    def is_overload(self, is_late: bool, enough_requests: float, now_s: float) -> bool:
        if not is_late:
            self.requests = 0
            return False
        if not self.requests:
            self.since_s = now_s
        self.requests += 1
        has_lasted = self.requests >= enough_requests and now_s - self.since_s >= _OVERLOAD_S
        if has_lasted or now_s < self.overloaded_until_s:
            self.overloaded_until_s = now_s + _RECOVERY_S
        return now_s < self.overloaded_until_s


def line_wait_s(
    route: Route, decoders: Sequence[Group], requests: int, tokens: int, mean_reply_tokens: float
) -> float:
    """How long full workers take to make room for that many requests."""
    slots = room_tokens = 0
    for group in decoders:
        hello = group.hello
        slots += len(group.ready) * hello.max_sequences
        room_tokens += group.ready_blocks * hello.layout.block_tokens
    turnovers = max(requests / slots, (tokens + requests * mean_reply_tokens / 2) / room_tokens)
    return turnovers * turnover_s(route.decode.worker, mean_reply_tokens)
