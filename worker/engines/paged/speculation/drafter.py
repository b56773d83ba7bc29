"""The interface of whatever proposes draft tokens for speculative decoding."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from worker.engines.paged.sequence import TokenSequence


@dataclass(slots=True)
class Proposal:
    # Only the sequences that it has a guess for.
    drafts: dict[TokenSequence, list[int]]
    # False if the time went on work that later steps will not repeat.
    is_typical: bool = True


class Drafter(Protocol):
    def may_guess(self, sequence: TokenSequence) -> bool: ...

    async def propose(self, depths: Mapping[TokenSequence, int]) -> Proposal:
        """Proposes up to the given number of tokens for each sequence, whose blocks have room."""
