"""What `generate()` yields: the text, reasoning and tool calls that one choice has gained."""

from typing import Literal, NamedTuple

from protocol.worker_pb2 import TokenLogprobs
from router.dispatch.request_state import FinishReason
from router.text.reply_parser import Part


class Scored(NamedTuple):
    """A copy, as the worker's message would keep its whole frame in memory."""

    token: int
    # Where its text starts in the choice's.
    offset_chars: int
    logprob: float
    # Tokens with their log probabilities, most likely first.
    top: list[tuple[int, float]]

    @classmethod
    def of(cls, token: int, offset_chars: int, logprobs: TokenLogprobs) -> "Scored":
        # Slices are lists, which are quicker to go through than protobuf's own containers.
        top = list(zip(logprobs.top_token_ids[:], logprobs.top_logprobs[:], strict=True))
        return cls(token, offset_chars, logprobs.logprob, top)


class Delta:
    """What one choice has gained since it was last read."""

    __slots__ = ("finish_reason", "index", "parts", "scores", "text")

    def __init__(self, index: int) -> None:
        self.index = index
        # A choice that has a parser gives parts in place of text.
        self.text = ""
        self.parts: list[Part] = []
        self.scores: list[Scored] = []
        # Set on the choice's last delta.
        self.finish_reason: FinishReason | Literal["tool_calls"] | None = None
