"""Sums compared positions up into figures."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from cluster.tools.verify.positions import Position

# A float holds e to this power.
MAX_EXPONENT = 700


@dataclass(frozen=True)
class Figures:
    """Those after `near_ties` are None where log probabilities were not compared."""

    tokens: int
    agreement: float
    agreement_with_near_ties: float
    near_ties: int
    mean_logprob_distance: float | None = None
    max_logprob_distance: float | None = None
    perplexity: float | None = None
    reference_perplexity: float | None = None
    perplexity_change: float | None = None
    # Of the mean difference in log probability, in nats. One token is too few to tell it.
    standard_error: float | None = None


class Tally:
    def __init__(self, near_tie: float) -> None:
        self._near_tie = near_tie
        self._tokens = self._agreed = self._near_ties = self._scored = 0
        self._distance_sum = self._max_distance = 0.0
        self._logprob_sum = self._reference_logprob_sum = self._squared_difference_sum = 0.0

    def add(self, positions: Iterable[Position]) -> None:
        for each in positions:
            self._tokens += 1
            self._agreed += each.agrees
            self._near_ties += each.is_near_tie(self._near_tie)
            if each.logprobs is not None:
                self._scored += 1
                self._distance_sum += each.distance
                self._max_distance = max(self._max_distance, each.distance)
                self._logprob_sum += each.logprobs[0]
                self._reference_logprob_sum += each.logprobs[1]
                self._squared_difference_sum += (each.logprobs[0] - each.logprobs[1]) ** 2

    def figures(self) -> Figures | None:
        """None if nothing was compared."""
        if not self._tokens:
            return None
        tolerated = (self._agreed + self._near_ties) / self._tokens
        counts = self._tokens, self._agreed / self._tokens, tolerated, self._near_ties
        if not self._scored:
            return Figures(*counts)
        return Figures(
            *counts,
            mean_logprob_distance=self._distance_sum / self._scored,
            max_logprob_distance=self._max_distance,
            perplexity=self._perplexity(self._logprob_sum),
            reference_perplexity=self._perplexity(self._reference_logprob_sum),
            perplexity_change=self._perplexity(self._logprob_sum - self._reference_logprob_sum) - 1,
            standard_error=self._standard_error() if self._scored > 1 else None,
        )

    def _standard_error(self) -> float:
        mean = (self._logprob_sum - self._reference_logprob_sum) / self._scored
        variance = max(0, self._squared_difference_sum / self._scored - mean**2)
        return math.sqrt(variance / (self._scored - 1))

    def _perplexity(self, logprob_sum: float) -> float:
        return math.exp(min(-logprob_sum / self._scored, MAX_EXPONENT))
