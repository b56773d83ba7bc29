"""Fits a worker's `StepCosts` to the steps that it has run lately."""

import math
from collections.abc import Sequence
from operator import mul

from protocol.step_costs import added_expert_share, assumed_step_costs
from protocol.worker_pb2 import StepCosts

# In seconds of the work measured, so that what was learnt outlasts a spell with none.
_FIT_MEMORY_S = 20
# About a short reply: long enough to span several prefills, short enough to show a change.
_GAP_MEMORY_STEPS = 100
# One step that a garbage collection or a frozen process held up says little about the next.
_MOST_SURPRISE = 4
# Long enough to span a prefill and the steps around it.
_EXPERT_MEMORY_STEPS = 20
# A cost is left as it is once the samples that showed it have all but faded.
_LEAST_EVIDENCE = 1e-9


class StepCostMeter:
    """A mixture of experts has one more cost: reading the experts that a step touches.

    That cost rises quickly with the first few streams and then levels off, which no cost for each
    token can describe. `expert_fraction` is the share of the experts that one token uses, and is 0
    for a dense model.
    """

    def __init__(self, expert_fraction: float = 0) -> None:
        assumed = assumed_step_costs()
        self._expert_fraction = expert_fraction
        # All the experts, a step of one token, and a token of context. The experts come first, so
        # that they take the blame when the first step of many streams is slower than that of one.
        self._decode = _Fit(0, assumed.step_s, assumed.context_token_s)
        self._prefill = _Fit(assumed.prefill_token_s, assumed.attention_s)
        self._restore = _Fit(assumed.restore_token_s)
        # What recent steps took beyond a step that only decodes, on average.
        self._pause_s = 0.0
        # The average of `_more_experts` over recent steps.
        self._recent_experts = 0.0

    @property
    def step_costs(self) -> StepCosts:
        experts_s, step_s, context_token_s = self._decode.costs
        prefill_token_s, attention_s = self._prefill.costs
        return StepCosts(
            step_s=step_s,
            context_token_s=context_token_s,
            prefill_token_s=prefill_token_s,
            attention_s=attention_s,
            restore_token_s=self._restore.costs[0],
            experts_s=experts_s,
            expert_fraction=self._expert_fraction,
        )

    def token_gap_s(self, context_tokens: int) -> float:
        return self.decode_s(context_tokens) + max(0, self._pause_s)

    def decode_s(self, context_tokens: int, streams: int | None = None) -> float:
        """Without `streams`, it touches as many experts as recent steps did."""
        experts = self._recent_experts if streams is None else self._more_experts(streams)
        return self._decode.predict((experts, 1, context_tokens))

    def prefill_s(self, tokens: int, attention: int, streams: int = 0) -> float:
        """What prompt tokens add to a step of so many streams."""
        return self._prefill.predict((tokens, attention)) + self._prompt_experts_s(tokens, streams)

    def record_decode(
        self, context_tokens: int, seconds: float, steps: float = 1, streams: int = 1
    ) -> None:
        """Steps that computed no prompt, and the time of one."""
        self._decode.add((self._more_experts(streams), 1, context_tokens), seconds, steps)
        self._note_experts(streams, steps)

    def record_prefill(self, tokens: int, attention: int, seconds: float, streams: int = 0) -> None:
        """The time that prompt tokens added to the steps that computed them."""
        seconds -= self._prompt_experts_s(tokens, streams)
        self._prefill.add((tokens, attention), max(seconds, 0), 1)
        self._note_experts(streams + tokens, 1)

    def record_restore(self, tokens: int, seconds: float) -> None:
        self._restore.add((tokens,), seconds, 1)

    def record_gap(self, context_tokens: int, seconds: float, steps: float = 1) -> None:
        """The time that streams waited for a token."""
        pause_s = seconds - self.decode_s(context_tokens)
        self._pause_s += (pause_s - self._pause_s) * -math.expm1(-steps / _GAP_MEMORY_STEPS)

    def forget_gaps(self) -> None:
        """For when no stream is running."""
        self._pause_s = self._recent_experts = 0

    def _more_experts(self, tokens: int) -> float:
        return added_expert_share(self._expert_fraction, tokens)

    def _prompt_experts_s(self, tokens: int, streams: int) -> float:
        share = self._more_experts(streams + tokens) - self._more_experts(streams)
        return share * self._decode.costs[0]

    def _note_experts(self, tokens: int, steps: float) -> None:
        weight = -math.expm1(-steps / _EXPERT_MEMORY_STEPS)
        self._recent_experts += (self._more_experts(tokens) - self._recent_experts) * weight


class _Fit:
    """seconds = the sum of costs times counts, by least squares with exponential decay. No cost is
    negative.

    Each sample moves the answer one round of coordinate descent. Where samples are too alike to
    tell two costs apart, it then stays where it was, and an exact solution would swing wildly.
    """

    def __init__(self, *costs: float) -> None:
        self.costs = list(costs)
        self._has_samples = False
        # For each count, the sums of its products with each count and, last, with the seconds.
        self._sums = [[0.0] * (len(costs) + 1) for _ in costs]

    def predict(self, counts: Sequence[float]) -> float:
        seconds: float = sum(map(mul, self.costs, counts))
        return seconds

    def add(self, counts: Sequence[float], seconds: float, weight: float) -> None:
        predicted_s = self.predict(counts)
        if self._has_samples:
            seconds = min(seconds, _MOST_SURPRISE * predicted_s + 1e-3)
        elif predicted_s:
            # Only the ratios of the assumed costs are trusted, so scale them to the first step.
            self.costs = [each * seconds / predicted_s for each in self.costs]
        self._has_samples = True
        kept = math.exp(-(seconds + 1e-4) * weight / _FIT_MEMORY_S)
        costs, factors = self.costs, (*counts, seconds)
        for index, count in enumerate(counts):
            if not count and not self._sums[index][index]:
                continue
            sums = self._sums[index] = [
                each * kept + weight * count * factor
                for each, factor in zip(self._sums[index], factors, strict=True)
            ]
            if sums[index] > _LEAST_EVIDENCE:
                unexplained = sums[-1] - sum(map(mul, costs, sums))
                costs[index] = max(0.0, costs[index] + unexplained / sums[index])
