"""Learns how long each kind of cached block is worth keeping."""

from enum import IntEnum


class Kind(IntEnum):
    """What a block was to the request that used it last."""

    # A part of the prompt that no earlier request had.
    NEW = 0
    # A part that an earlier request had too, such as the history of a conversation that came back.
    REUSED = 1
    # A part of the reply. The next turn often lacks it, as when a template drops the reasoning.
    REPLY = 2
    # Another worker fetched it, so its conversation has probably moved there.
    LENT = 3


# A hit is late if it comes in this last share of a lifetime. Earlier hits would have happened
# with a much shorter lifetime too, so they say nothing about the right one.
LATE_SHARE = 2 / 3
# Every kind starts with this many late hits at the average rate, so a few hits move it little.
PRIOR_HITS = 4
# In average lifetimes, which is about the time that it takes to replace the whole cache.
HALF_LIFE = 8
# No lifetime is further than this factor from the average, so each kind is still observed.
MOST_RATIO = 6


def kinds_of(blocks: int, prompt_blocks: int, reused_blocks: int) -> list[Kind]:
    """The kind of each of a request's first `blocks` blocks."""
    kinds = [Kind.REUSED] * min(reused_blocks, prompt_blocks)
    kinds += [Kind.NEW] * (prompt_blocks - len(kinds))
    kinds += [Kind.REPLY] * (blocks - len(kinds))
    return kinds[:blocks]


class Lifetimes:
    """A kind's lifetime is proportional to its chance of a late hit.

    The late part of a lifetime then earns every kind the same hits for the memory that it takes,
    so no kind would gain from taking memory from another. With no evidence, all lifetimes are 1,
    which is LRU.
    """

    def __init__(self) -> None:
        self._late_hits = [0.0] * len(Kind)
        self._outcomes = [0.0] * len(Kind)

    def current(self) -> list[float]:
        """By kind, as multiples of the average."""
        mean_chance = sum(self._late_hits) / (sum(self._outcomes) or 1)
        ratios = (
            (hits + PRIOR_HITS) / (outcomes * mean_chance + PRIOR_HITS)
            for hits, outcomes in zip(self._late_hits, self._outcomes, strict=True)
        )
        return [min(max(ratio, 1 / MOST_RATIO), MOST_RATIO) for ratio in ratios]

    def note_hit(self, kind: Kind, weight: float, lifetime_left: float) -> None:
        if lifetime_left < LATE_SHARE * self.current()[kind]:
            self._late_hits[kind] += weight
            self._outcomes[kind] += weight

    def note_eviction(self, kind: Kind, weight: float) -> None:
        self._outcomes[kind] += weight

    def fade(self, elapsed: float) -> None:
        """Discounts what was seen so far, so that the lifetimes follow a change of traffic."""
        factor = 0.5 ** (elapsed / HALF_LIFE)
        self._late_hits = [each * factor for each in self._late_hits]
        self._outcomes = [each * factor for each in self._outcomes]
