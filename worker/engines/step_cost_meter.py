"""Fits a worker's `StepCosts` to the steps that it has run lately."""

import math

from protocol.step_costs import assumed_step_costs
from protocol.worker_pb2 import StepCosts

# In seconds of the work measured, so that what was learnt outlasts a spell with none.
_FIT_MEMORY_S = 20
# About a short reply: long enough to span several prefills, short enough to show a change.
_GAP_MEMORY_STEPS = 100
# One step that a garbage collection or a frozen process held up says little about the next.
_MOST_SURPRISE = 4


class StepCostMeter:
    def __init__(self) -> None:
        assumed = assumed_step_costs()
        self._decode = _Fit(assumed.step_s, assumed.context_token_s)
        self._prefill = _Fit(assumed.prefill_token_s, assumed.attention_s)
        self._restore = _Fit(assumed.restore_token_s, 0)
        # What recent steps took beyond a step that only decodes, on average.
        self._pause_s = 0.0

    @property
    def step_costs(self) -> StepCosts:
        return StepCosts(
            step_s=self._decode.a,
            context_token_s=self._decode.b,
            prefill_token_s=self._prefill.a,
            attention_s=self._prefill.b,
            restore_token_s=self._restore.a,
        )

    def token_gap_s(self, context_tokens: int) -> float:
        return self.decode_s(context_tokens) + max(0, self._pause_s)

    def decode_s(self, context_tokens: int) -> float:
        return self._decode.predict(1, context_tokens)

    def prefill_s(self, tokens: int, attention: int) -> float:
        return self._prefill.predict(tokens, attention)

    def record_decode(self, context_tokens: int, seconds: float, steps: float = 1) -> None:
        """Steps that computed no prompt, and the time of one."""
        self._decode.add(1, context_tokens, seconds, steps)

    def record_prefill(self, tokens: int, attention: int, seconds: float) -> None:
        """The time that prompt tokens added to the steps that computed them."""
        self._prefill.add(tokens, attention, max(seconds, 0), 1)

    def record_restore(self, tokens: int, seconds: float) -> None:
        self._restore.add(tokens, 0, seconds, 1)

    def record_gap(self, context_tokens: int, seconds: float, steps: float = 1) -> None:
        """The time that streams waited for a token."""
        pause_s = seconds - self.decode_s(context_tokens)
        self._pause_s += (pause_s - self._pause_s) * -math.expm1(-steps / _GAP_MEMORY_STEPS)

    def forget_gaps(self) -> None:
        self._pause_s = 0


class _Fit:
    """seconds = a * x + b * y, by least squares with exponential decay, where a, b >= 0.

    Each sample moves the answer one round of coordinate descent. Where samples are too alike to
    tell a from b, it then stays where it was, and an exact solution would swing wildly.
    """

    def __init__(self, a: float, b: float) -> None:
        self.a, self.b = a, b
        self._xx = self._xy = self._yy = self._xt = self._yt = 0.0

    def predict(self, x: float, y: float) -> float:
        return self.a * x + self.b * y

    def add(self, x: float, y: float, seconds: float, count: float) -> None:
        predicted_s = self.predict(x, y)
        if self._xx:
            seconds = min(seconds, _MOST_SURPRISE * predicted_s + 1e-3)
        elif predicted_s:
            # Only the ratio of the assumed costs is trusted, so scale both to the first step.
            self.a, self.b = self.a * seconds / predicted_s, self.b * seconds / predicted_s
        kept = math.exp(-(seconds + 1e-4) * count / _FIT_MEMORY_S)
        self._xx = self._xx * kept + count * x * x
        self._xy = self._xy * kept + count * x * y
        self._yy = self._yy * kept + count * y * y
        self._xt = self._xt * kept + count * x * seconds
        self._yt = self._yt * kept + count * y * seconds
        self.a = max(0.0, (self._xt - self.b * self._xy) / self._xx)
        if self._yy:
            self.b = max(0.0, (self._yt - self.a * self._xy) / self._yy)
