"""How long one model's steps take on one kind of worker."""

import re
from bisect import bisect_left
from itertools import pairwise
from typing import Annotated, Literal

import msgspec

from protocol.settings import PositiveFloat, PositiveInt, Settings
from worker.engines.paged.runner import StepWork

FORMAT_2_KEYS = ("expert_fraction", "shares_prefixes")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_Cost = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
# Rows of (count, milliseconds). Straight lines join them, and go on past the last.
Curve = Annotated[list[tuple[PositiveInt, _Cost]], msgspec.Meta(min_length=2)]


class Profile(Settings, frozen=True, kw_only=True):
    format: int = 1
    model: str
    gpu: str
    engine: str
    # estimate: from data sheets, or from another GPU's figures.
    source: Literal["measured", "estimate"]
    gpus_per_worker: PositiveFloat = 1
    max_context_tokens: PositiveInt
    kv_cache_tokens: PositiveInt
    kv_bytes_per_token: PositiveInt
    # A step that computes no prompt, by its number of streams, were their contexts empty.
    decode_ms: Curve
    # A step that computes some prompt, by all its tokens, were attention free.
    prefill_ms: Curve
    # For each token of a stream's context.
    context_token_ns: _Cost
    # For each token that a prompt token attends to.
    attention_ns: _Cost
    # Since format 2: the share of a layer's experts that one token uses, or 0 for a dense model.
    # The curves have the experts' time in them. Simulated workers need this to fit their costs.
    expert_fraction: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0
    # Since format 2: whether a step reads a prefix once for the streams that share it.
    shares_prefixes: bool = False

    def __post_init__(self) -> None:
        if self.format not in (1, 2):
            raise ValueError(f"format {self.format} is not one that this release can read")
        for key in FORMAT_2_KEYS:
            if getattr(self, key) and self.format < 2:
                raise ValueError(f"{key} needs format 2")
        if _CONTROL.search(self.model + self.gpu + self.engine):
            raise ValueError("model, gpu and engine cannot have control characters")
        for name, curve in (("decode_ms", self.decode_ms), ("prefill_ms", self.prefill_ms)):
            if any(left[0] >= right[0] for left, right in pairwise(curve)):
                raise ValueError(f"the counts of {name} must increase from row to row")

    def step_s(self, work: StepWork) -> float:
        curve = self.prefill_ms if work.prefill_tokens else self.decode_ms
        attention_ns = (
            work.context_tokens * self.context_token_ns + work.attention * self.attention_ns
        )
        return _interpolate(curve, work.streams + work.prefill_tokens) / 1e3 + attention_ns / 1e9


def _interpolate(curve: Curve, count: int) -> float:
    if count <= curve[0][0]:
        return curve[0][1]
    right = min(bisect_left(curve, (count, 0)), len(curve) - 1)
    (low, low_ms), (high, high_ms) = curve[right - 1], curve[right]
    return max(low_ms + (high_ms - low_ms) * (count - low) / (high - low), min(low_ms, high_ms))
