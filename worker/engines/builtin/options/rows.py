"""What the parts share: an order's checked options, and its row of a step's logits."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from protocol.worker_pb2 import Sampling
from worker.engines.builtin.grammar.guide import Guide
from worker.engines.builtin.sampling import LIMIT, is_greedy, sharpness_of
from worker.engines.builtin.sizing import SLICE_ROWS
from worker.engines.paged.runner import TokenHistory

# OpenAI's limit. A scored prompt has this many for every token, all in one frame.
MAX_TOP_LOGPROBS = 20
T = TypeVar("T")


class Penalty(NamedTuple):
    repetition: float = 1
    presence: float = 0
    frequency: float = 0


NO_PENALTY = Penalty()


class RowOptions:
    """An order's `TokenHistory.state`. Its numbers are read once, and bounded to fit float32."""

    def __init__(self, sampling: Sampling, guide: Guide | None = None) -> None:
        self.guide = guide
        self._refusal = _refusal(sampling)
        self.top_logprobs = sampling.top_logprobs if sampling.HasField("top_logprobs") else None
        bias = dict(sampling.logit_bias)
        self.bias_tokens = np.array(list(bias), np.int64)
        self.bias_values = np.clip(list(bias.values()), -LIMIT, LIMIT).astype(np.float32)
        self.penalty = Penalty(
            max(_bounded(sampling.repetition_penalty or 1), 1 / LIMIT),
            _bounded(sampling.presence_penalty),
            _bounded(sampling.frequency_penalty),
        )
        # How far below the highest logit min_p cuts.
        self.min_p_gap: float | None = None
        if sampling.min_p > 0 and not is_greedy(sampling):
            self.min_p_gap = -math.log(sampling.min_p) / sharpness_of(sampling)

    @classmethod
    def of(cls, history: TokenHistory) -> "RowOptions":
        if history.state is None:
            history.state = cls(history.order.sampling)
        options: RowOptions = history.state
        return options

    @property
    def fault(self) -> str | None:
        """Why the order cannot go on, in words for its client."""
        return self._refusal or (self.guide.fault if self.guide else None)


class Row(NamedTuple):
    """An order that draws a token in this step."""

    # Of its logits.
    number: int
    options: RowOptions
    history: TokenHistory
    # Of the token to be drawn.
    position: int
    # The token before that. It may be a `pending_token`, which the history may or may not have.
    last_token: int
    banned_tokens: Sequence[int]


def slices(rows: Sequence[T]) -> Iterator[Sequence[T]]:
    """Each row's logits are as large as the vocabulary, so only so many are made at once."""
    return (rows[first : first + SLICE_ROWS] for first in range(0, len(rows), SLICE_ROWS))


def _bounded(value: float) -> float:
    return min(max(value, -LIMIT), LIMIT)


def _refusal(sampling: Sampling) -> str | None:
    if sampling.top_logprobs > MAX_TOP_LOGPROBS:
        return f"top_logprobs is above {MAX_TOP_LOGPROBS}"
    if any(map(math.isnan, sampling.logit_bias.values())):
        return "a value of logit_bias is not a number"
    for name in ("presence_penalty", "frequency_penalty", "repetition_penalty"):
        if math.isnan(getattr(sampling, name)):
            return f"{name} is not a number"
    return "repetition_penalty is negative" if sampling.repetition_penalty < 0 else None
