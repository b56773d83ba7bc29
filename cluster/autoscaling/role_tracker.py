"""When a better division of a pool's workers has been better for long enough to change roles.

It keeps a cumulative sum (CUSUM) of the worker time that each other division would have saved.
A large gain is therefore acted on in seconds, a small one in minutes, and noise never.
"""

import math
from collections.abc import Mapping

from protocol.demand import CATCH_UP_S

# For each worker that changes role: the worker time that must have been lost first, and the share
# of that worker's busy time below which a gain is taken for an error of the model.
_CHANGE_COST_S = 4
_MARGIN = 0.02
# Routers' reports of a change arrive within this time.
_LEAST_WATCH_S = 3
# A late decision counts for no more than this, since nothing is known of the time in between.
_LONGEST_INTERVAL_S = 2
# As with route flap damping in BGP, each reversal doubles the evidence that the next one needs, and
# that penalty fades.
LEAST_REVERSAL_S = 30
_PENALTY_HALF_LIFE_S = 300
# The roles count as wrong if other ones would lower the utilisation to this share of what it is.
_CLEARLY_BETTER = 0.9


class RoleTracker:
    def __init__(self) -> None:
        # The workers and the prefill workers that the evidence is about, and since when.
        self._division = (0, 0)
        self._since_s = self._seen_s = -math.inf
        # By the number of prefill workers, in seconds of one worker's time.
        self._saved_s: dict[int, float] = {}
        self._changed_s = self._wrong_s = -math.inf
        # The direction of the last change, unless the pool has been resized since.
        self._was_to_prefill: bool | None = None
        self._penalty = 0.0

    def wish(
        self, now_s: float, workers: int, prefill: int, utilizations: Mapping[int, float]
    ) -> int:
        """The number of prefill workers to have. `utilizations` has each number that is allowed."""
        if (workers, prefill) != self._division:
            if self._division[0] not in (0, workers):
                self._was_to_prefill = None
            self._division, self._saved_s = (workers, prefill), {}
            self._since_s = self._seen_s = now_s
        elapsed_s, self._seen_s = min(now_s - self._seen_s, _LONGEST_INTERVAL_S), now_s
        current = utilizations[prefill]
        if min(utilizations.values()) < _CLEARLY_BETTER * current:
            self._wrong_s = now_s
        better, is_due = {}, False
        for count, utilization in utilizations.items():
            moved = abs(count - prefill)
            gain = workers * (current - utilization) - _MARGIN * moved * current
            saved_s = self._saved_s[count] = max(0, self._saved_s.get(count, 0) + gain * elapsed_s)
            if gain > 0:
                better[count] = saved_s
                is_due |= saved_s >= moved * self._cost_s(now_s, count > prefill)
        if not is_due or now_s - self._since_s < _LEAST_WATCH_S:
            return prefill
        # Utilisation has one minimum, so all the better divisions lie on the same side.
        return max(better, key=better.__getitem__)

    def note_change(self, now_s: float, *, is_to_prefill: bool) -> None:
        self._penalty = self._faded_penalty(now_s) + self._reverses(is_to_prefill)
        self._changed_s, self._was_to_prefill = now_s, is_to_prefill

    def is_unsettled(self, now_s: float) -> bool:
        """Whether the pool's backlog may be due to its roles."""
        return now_s - max(self._wrong_s, self._changed_s) < 2 * CATCH_UP_S

    def _cost_s(self, now_s: float, is_to_prefill: bool) -> float:
        if not self._reverses(is_to_prefill):
            return _CHANGE_COST_S
        if now_s - self._changed_s < LEAST_REVERSAL_S:
            return math.inf
        return float(_CHANGE_COST_S * 2 ** self._faded_penalty(now_s))

    def _reverses(self, is_to_prefill: bool) -> bool:
        return self._was_to_prefill is (not is_to_prefill)

    def _faded_penalty(self, now_s: float) -> float:
        return float(self._penalty * 0.5 ** ((now_s - self._changed_s) / _PENALTY_HALF_LIFE_S))
