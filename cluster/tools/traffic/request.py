"""One request of a workload, and what became of it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True, slots=True)
class Request:
    at_s: float
    # The prompt, as runs of (text id, tokens). Equal ids stand for equal text, or its beginning.
    parts: tuple[tuple[int, int], ...]
    prompt_tokens: int
    output_tokens: int
    # False for warm-up and cool-down requests, which are left out of the results.
    is_counted: bool = True
    # The name that a trace gives as `model`, for planning a cluster of several models.
    model: str = ""
    # Turns with the same id are sent one after another. 0 stands for a request on its own.
    conversation: int = 0

    def at(self, at_s: float) -> "Request":
        return replace(self, at_s=at_s)


def text_ids() -> Iterator[int]:
    """Ids for the texts of one workload. They fit in 32 bits: the planner uses them as tokens."""
    return iter(range(1, 1 << 32))


@dataclass(slots=True)
class Outcome:
    sent_s: float
    # rejected: the server refused it. failed: anything else that went wrong.
    status: Literal["completed", "rejected", "failed"] = "failed"
    first_token_s: float = 0
    ended_s: float = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    # None if the request has no such objective.
    ttft_objective_s: float | None = None
    # Whether a prefill worker computed its prompt; None if that is not known.
    was_split: bool | None = None
    error: str = ""

    @property
    def ttft_s(self) -> float:
        return self.first_token_s - self.sent_s

    @property
    def tpot_s(self) -> float | None:
        """None for a reply of one token."""
        gaps = self.output_tokens - 1
        return (self.ended_s - self.first_token_s) / gaps if gaps > 0 else None
