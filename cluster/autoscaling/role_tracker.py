"""When a better division of a pool's workers has been better for long enough to change roles.

It keeps a cumulative sum (CUSUM) of the worker time that each other division would have saved.
A large gain is therefore acted on in seconds, and a small one in minutes.
"""

import math
from collections import deque
from collections.abc import Mapping
from itertools import pairwise
from statistics import fmean

from protocol.demand import CATCH_UP_S
from router.control.demand_meter import WINDOW_S

# For each worker that changes role: the worker time that must have been lost first, and the share
# of that worker's busy time below which a gain is taken for an error of the model.
_CHANGE_COST_S = 2
_MARGIN = 0.02
# The customary allowance and threshold of a CUSUM test, in units of the noise of one sample.
_NOISE_ALLOWANCE, _NOISE_THRESHOLD = 0.5, 5
_NOISE_SAMPLES = 30
# Routers' reports of a change arrive within this time.
_LEAST_WATCH_S = 3
# A late decision counts for no more than this, since nothing is known of the time in between.
_LONGEST_INTERVAL_S = 2
# As with route flap damping in BGP, each reversal doubles the cost of the next one, and that
# penalty fades.
LEAST_REVERSAL_S = 30
_PENALTY_HALF_LIFE_S = 300
# The roles can explain a backlog if the utilisation is above the first value, and other roles would
# lower it to the second value times what it is.
_NEARLY_FULL, _CLEARLY_BETTER = 0.8, 0.9


class RoleTracker:
    def __init__(self) -> None:
        # The division that the evidence is about, and since when.
        self._workers = self._prefill = 0
        self._since_s = self._seen_s = -math.inf
        # By the number of prefill workers, in seconds of one worker's time.
        self._saved_s: dict[int, float] = {}
        self._noise = _MixNoise()
        self._changed_s = self._wrong_s = -math.inf
        # The direction of the last change, unless the pool has been resized since.
        self._was_to_prefill: bool | None = None
        self._penalty = 0.0

    def wish(
        self, now_s: float, workers: int, prefill: int, utilizations: Mapping[int, float]
    ) -> int:
        """The number of prefill workers to have. `utilizations` has each number that is allowed."""
        if (workers, prefill) != (self._workers, self._prefill):
            self._start_again(now_s, workers, prefill)
        elapsed_s, self._seen_s = min(now_s - self._seen_s, _LONGEST_INTERVAL_S), now_s
        current, least = utilizations[prefill], min(utilizations.values())
        if current > _NEARLY_FULL and least < _CLEARLY_BETTER * current:
            self._wrong_s = now_s
        self._noise.add(now_s, utilizations)
        better, is_due = {}, False
        for count, utilization in utilizations.items():
            moved, noise = abs(count - prefill), workers * least * self._noise.of(prefill, count)
            gain = workers * (current - utilization)
            gain -= _MARGIN * moved * current + _NOISE_ALLOWANCE * noise
            saved_s = self._saved_s[count] = max(0, self._saved_s.get(count, 0) + gain * elapsed_s)
            if gain > 0:
                better[count] = saved_s
                cost_s = moved * self._cost_s(now_s, count > prefill)
                is_due |= saved_s >= cost_s + _NOISE_THRESHOLD * noise * WINDOW_S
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

    def _start_again(self, now_s: float, workers: int, prefill: int) -> None:
        if self._workers not in (0, workers):
            self._was_to_prefill = None
        self._workers, self._prefill, self._saved_s = workers, prefill, {}
        self._since_s = self._seen_s = now_s

    def _cost_s(self, now_s: float, is_to_prefill: bool) -> float:
        if not self._reverses(is_to_prefill):
            # The routers' window still held earlier traffic, so the last move may be too small.
            return 0 if now_s - self._changed_s <= WINDOW_S else _CHANGE_COST_S
        if now_s - self._changed_s < LEAST_REVERSAL_S:
            return math.inf
        return float(_CHANGE_COST_S * 2 ** self._faded_penalty(now_s))

    def _reverses(self, is_to_prefill: bool) -> bool:
        return self._was_to_prefill is (not is_to_prefill)

    def _faded_penalty(self, now_s: float) -> float:
        return float(self._penalty * 0.5 ** ((now_s - self._changed_s) / _PENALTY_HALF_LIFE_S))


class _MixNoise:
    """How much the mix of prompts and replies varies from one of the routers' windows to the next.

    Utilisations are taken relative to the lowest, so that a varying request rate is no noise.
    """

    def __init__(self) -> None:
        self._samples: deque[dict[int, float]] = deque(maxlen=_NOISE_SAMPLES)
        self._next_s = -math.inf

    def add(self, now_s: float, utilizations: Mapping[int, float]) -> None:
        if now_s >= self._next_s and (least := min(utilizations.values())):
            self._next_s = now_s + WINDOW_S
            self._samples.append({count: each / least for count, each in utilizations.items()})

    def of(self, count: int, other: int) -> float:
        """The noise in the difference between two divisions."""
        gaps = [s[count] - s[other] for s in self._samples if count in s and other in s]
        # A lasting change of the traffic makes up to two large steps, which are no noise.
        squares = sorted((later - earlier) ** 2 for earlier, later in pairwise(gaps))[:-2]
        return math.sqrt(fmean(squares)) if squares else 0
