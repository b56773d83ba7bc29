"""Finds the sequences of a step whose common prefix is worth reading once for all of them.

The prefix cache gives such sequences the same blocks, so their block tables tell who shares what.
Nothing is kept between steps, and a sequence may therefore join or leave a group at any step.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# A group's part of the prefix starts and ends at a multiple of this, as the kernels' tiles do.
ALIGNMENT_TOKENS = 128
# A chunk of more tokens fills the GPU by itself, and gains nothing from a group.
_MOST_MEMBER_TOKENS = 384
# A shorter one leaves most of the GPU idle. Even alone, it gains as much as this many streams do.
_PROMPT_STREAMS = 28
# A group is priced at two readings of its prefix for each 32 streams or part of that, which is
# about what the arithmetic for a tile of their queries takes.
_TILE_STREAMS = 32
_TILE_READINGS = 2


@dataclass(slots=True)
class Reader:
    """Consecutive new tokens of one sequence, which attend to all the tokens before them."""

    blocks: list[int]
    start: int
    tokens: int
    is_prompt: bool


class PrefixGroup(NamedTuple):
    """Readers that have the same blocks for positions `start` to `end`.

    `start` is 0, or the `end` of a larger group that has all of these members.
    """

    start: int
    end: int
    # Indices of readers, in order.
    members: list[int]


@dataclass(frozen=True)
class PrefixSharing:
    """The rule for when a group pays. The defaults were measured on an H100."""

    block_tokens: int
    # A group costs as much as this many streams that each read the prefix. The streams find most
    # of it in the GPU's L2 cache, and the group fills a tile of queries whatever its size.
    cost_streams: int = 4
    # Each member's results must be merged, which costs more than a short prefix saves.
    least_tokens: int = 256
    # A step with groups runs two more kernels in each layer, so it must save this much reading.
    least_saved_tokens: int = 49_152

    def groups(self, readers: Sequence[Reader]) -> list[PrefixGroup]:
        """Each group comes before the groups inside it."""
        groups = list(self._groups_within(0, range(len(readers)), readers))
        for group in groups:  # The list grows as it is read.
            groups += self._groups_within(group.end, group.members, readers)
        saved_tokens = sum(
            (_streams(members, readers) - self.cost_streams) * (end - start)
            for start, end, members in groups
        )
        return groups if saved_tokens >= self.least_saved_tokens else []

    def unread_tokens(self, streams: Sequence[Reader]) -> int:
        """How many tokens of the streams' contexts their groups spare a step from reading."""
        return sum(
            spared_readings(len(members)) * (end - start)
            for start, end, members in self.groups(streams)
        )

    def is_possible(self, tables: Sequence[list[int]]) -> bool:
        """A quick test of whether enough streams with these block tables begin alike."""
        return len(tables) - len({blocks[0] for blocks in tables}) >= self.cost_streams

    def _groups_within(
        self, start: int, outer_members: Iterable[int], readers: Sequence[Reader]
    ) -> Iterator[PrefixGroup]:
        block_tokens = self.block_tokens
        unit = max(ALIGNMENT_TOKENS, block_tokens)
        least_end = start + -(-self.least_tokens // unit) * unit
        first_blocks = slice(start // block_tokens, least_end // block_tokens)
        candidates: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for member in outer_members:
            reader = readers[member]
            if reader.start >= least_end and reader.tokens <= _MOST_MEMBER_TOKENS:
                candidates[tuple(reader.blocks[first_blocks])].append(member)
        for members in candidates.values():
            is_lone_stream = len(members) == 1 and not readers[members[0]].is_prompt
            if is_lone_stream or _streams(members, readers) <= self.cost_streams:
                continue
            # What the first and the last of some sorted lists have in common, all of them have.
            tables = [readers[member].blocks for member in members]
            first, last = min(tables), max(tables)
            end, most = least_end, min(readers[member].start for member in members)
            while end + unit <= most:
                blocks = slice(end // block_tokens, (end + unit) // block_tokens)
                if first[blocks] != last[blocks]:
                    break
                end += unit
            yield PrefixGroup(start, end, members)


def spared_readings(streams: int) -> int:
    """How many fewer times a step reads a prefix if so many streams form a group."""
    return max(0, streams - _TILE_READINGS * -(-streams // _TILE_STREAMS))


def _streams(members: Iterable[int], readers: Sequence[Reader]) -> int:
    return sum([_PROMPT_STREAMS if readers[member].is_prompt else 1 for member in members])
