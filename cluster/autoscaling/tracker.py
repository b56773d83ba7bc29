"""One pool's recent usage, and the size that follows from it."""

import math
from collections import deque
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from cluster.autoscaling.rules import Size
from cluster.autoscaling.settings import AutoscalingSettings

# Usage is averaged over spans of _SPAN_S. A trend is a rise across all _TREND_SPANS of them.
_SPAN_S = 30
_TREND_SPANS = 4
_MOST_FORESEEN_GROWTH = 0.3
_ASSUMED_START_S = 60
# A pool is stalled once a requested replica has been pending for this long.
STALL_S = 600
# Hysteresis: without it, a load near a threshold would scale the pool up and down for ever.
_SHRINK_MARGIN = 0.95
# Replicas are removed one at a time, and at most this many per `downscale_delay_s`.
_SHRINKS_PER_DELAY = 8


class _Sample(NamedTuple):
    at_s: float
    workers: float


class Tracker:
    def __init__(self) -> None:
        # Usage is in workers kept fully busy. `expected` is for when a new replica would be ready.
        self.usage = self.expected = self.peak = 0.0
        self.is_stalled = False
        self._samples: deque[_Sample] = deque()
        self._highs: deque[_Sample] = deque()
        # When each replica that is on its way was asked for, and how long the last one took.
        self._asked_s: deque[float] = deque()
        self._start_s: float = _ASSUMED_START_S
        self._size: Size | None = None
        self._quiet_since_s = math.inf
        self._shrunk_s = -math.inf

    def note_size(self, now_s: float, size: Size) -> None:
        before, self._size = self._size or size, size
        for _ in range(min(size.running - before.running, len(self._asked_s))):
            self._start_s = now_s - self._asked_s.popleft()
        coming = max(0, size.target - size.running)
        while len(self._asked_s) > coming:
            self._asked_s.pop()
        self._asked_s.extend([now_s] * (coming - len(self._asked_s)))
        self.is_stalled = bool(self._asked_s) and now_s - self._asked_s[0] > STALL_S
        if size.target > before.target:
            self._quiet_since_s = now_s
        elif size.target < before.target:
            self._shrunk_s = now_s

    def note_usage(self, now_s: float, workers: float, delay_s: float) -> None:
        self._quiet_since_s = min(self._quiet_since_s, now_s)
        self.usage = workers
        _keep(self._samples, _Sample(now_s, workers), _SPAN_S * _TREND_SPANS)
        self.expected = self._expect(now_s)
        _keep(self._highs, _Sample(now_s, workers), delay_s)
        self.peak = max(self.expected, *(each.workers for each in self._highs))

    def note_gap(self) -> None:
        """Restart the downscale delay, since missing reports may have hidden some load."""
        self._quiet_since_s = math.inf

    def wish(self, now_s: float, size: Size, settings: AutoscalingSettings) -> int:
        """The desired replica count, before the pool's bounds and the GPU budget apply."""
        full, delay_s = settings.target_utilization, settings.downscale_delay_s
        # Headroom absorbs small bursts, so only a burst beyond full capacity counts at once.
        usage = max(self.expected, self.usage if self.usage > size.target else 0)
        if (needed := _replicas(usage / full)) > size.target:
            return needed
        is_quiet = now_s - self._quiet_since_s >= delay_s
        if not is_quiet or now_s - self._shrunk_s < delay_s / _SHRINKS_PER_DELAY:
            return size.target
        enough = _replicas(self.peak / full / _SHRINK_MARGIN)
        # Replicas that are still starting serve nobody, so they can all be removed at once.
        return min(size.target, max(enough, min(size.target - 1, size.running)))

    def _expect(self, now_s: float) -> float:
        spans: list[list[float]] = [[] for _ in range(_TREND_SPANS)]
        for at_s, workers in self._samples:
            spans[min(int((now_s - at_s) / _SPAN_S), _TREND_SPANS - 1)].append(workers)
        # Load that has ended needs no more replicas, however high its mean still is.
        recent = fmean(spans[0]) if self.usage else 0
        if not all(spans):
            return recent
        rises = [later - earlier for later, earlier in pairwise(map(fmean, spans))]
        # One step up is no trend.
        if min(rises) <= abs(fmean(rises)) / 4:
            return recent
        growth = fmean(rises) / _SPAN_S * (self._start_s + _SPAN_S / 2)
        return recent + min(growth, _MOST_FORESEEN_GROWTH * recent)


def _replicas(workers: float) -> int:
    return math.ceil(round(workers, 9))


def _keep(samples: deque[_Sample], new: _Sample, length_s: float) -> None:
    samples.append(new)
    while new.at_s - samples[0].at_s > length_s:
        samples.popleft()
