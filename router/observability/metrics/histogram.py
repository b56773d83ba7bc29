"""A histogram of durations that takes no lock, as prometheus-client's does at each observation."""

from bisect import bisect_left
from collections.abc import Mapping

# One set for every duration, with the usual objectives on its edges. A last bucket has the rest.
BOUNDS_S = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075),
    *(0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0, 5.0, 10.0, 20.0, 60.0, 180.0, 600.0),
)


class Histogram:
    __slots__ = ("counts", "sum_s")

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS_S) + 1)
        self.sum_s = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS_S, seconds)] += 1
        self.sum_s += seconds


def quantile_s(counts: Mapping[int, int], fraction: float) -> float | None:
    """From counts by bucket. It interpolates as Prometheus does, so that the two agree."""
    rank = fraction * sum(counts.values())
    for bucket, count in sorted(counts.items()):
        if count and rank <= count:
            if bucket >= len(BOUNDS_S):
                return BOUNDS_S[-1]
            lower_s = BOUNDS_S[bucket - 1] if bucket else 0
            return lower_s + (BOUNDS_S[bucket] - lower_s) * rank / count
        rank -= count
    return None
