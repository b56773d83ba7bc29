"""Learns how long each kind of cached block is worth keeping."""

from enum import IntEnum


class BlockKind(IntEnum):
    """What a block was to the request that used it last."""

    # A part of the prompt that no earlier request had.
    NEW = 0
    # A part that an earlier request had too, such as the history of a conversation that came back.
    REUSED = 1
    # A part of the reply. The next turn often lacks it, as when a template drops the reasoning.
    REPLY = 2
    # Another worker fetched it, so its conversation has moved there, or it is there too.
    LENT = 3


# A hit is late if it comes in this last share of a lifetime. Earlier hits would have happened
# with a much shorter lifetime too, so they say nothing about the right one.
LATE_SHARE = 2 / 3
# The lifetimes before anything has been seen, and how many late hits that guess is worth.
PRIORS = {BlockKind.NEW: 1, BlockKind.REUSED: 2, BlockKind.REPLY: 1}
PRIOR_HITS = 4
# In average lifetimes, which is about the time that it takes to replace the whole cache.
HALF_LIFE = 8
# The shortest is long enough that a kind's hits are still seen, so that it can recover.
SHORTEST, LONGEST = 1 / 16, 6


def kinds_of(blocks: int, prompt_blocks: int, reused_blocks: int) -> list[BlockKind]:
    """The kind of each of a request's first `blocks` blocks."""
    kinds = [BlockKind.REUSED] * min(reused_blocks, prompt_blocks)
    kinds += [BlockKind.NEW] * (prompt_blocks - len(kinds))
    kinds += [BlockKind.REPLY] * (blocks - len(kinds))
    return kinds[:blocks]


class Lifetimes:
    """A kind's lifetime is proportional to its chance of a late hit.

    The late part of a lifetime then earns every kind the same hits for the memory that it takes,
    so no kind would gain from taking memory from another. Equal lifetimes would be LRU.

    A lent block always has the shortest lifetime, as the other copy could serve any hit on it.
    """

    def __init__(self) -> None:
        self._late_hits = [0.0] * len(PRIORS)
        self._outcomes = [0.0] * len(PRIORS)

    def current(self) -> list[float]:
        """By kind, as multiples of the average."""
        mean_chance = sum(self._late_hits) / (sum(self._outcomes) or 1)
        ratios = (
            (self._late_hits[kind] + PRIOR_HITS * prior)
            / (self._outcomes[kind] * mean_chance + PRIOR_HITS)
            for kind, prior in PRIORS.items()
        )
        return [*(min(max(ratio, SHORTEST), LONGEST) for ratio in ratios), SHORTEST]

    def note_hit(self, kind: BlockKind, weight: float, lifetime_left: float) -> None:
        if kind in PRIORS and lifetime_left < LATE_SHARE * self.current()[kind]:
            self._late_hits[kind] += weight
            self._outcomes[kind] += weight

    def note_eviction(self, kind: BlockKind, weight: float) -> None:
        if kind in PRIORS:
            self._outcomes[kind] += weight

    def fade(self, elapsed: float) -> None:
        """Discounts what was seen so far, so that the lifetimes follow a change of traffic."""
        factor = 0.5 ** (elapsed / HALF_LIFE)
        self._late_hits = [each * factor for each in self._late_hits]
        self._outcomes = [each * factor for each in self._outcomes]
