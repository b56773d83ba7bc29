"""Divides a step's attention among the GPU's programs, and packs the step for the kernels.

A row whose context is read in several parts gets a partial result from each, in a slot of its own.
Its slots are a fixed stride apart: first those of its shared prefixes, then those of the rest.
"""

import math
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter

import torch
from torch import Tensor

from worker.engines.builtin.cuda.step import NO_SLOT, RECORD_FIELDS, Layout
from worker.engines.paged.runner import NO_ADAPTER, Chunk
from worker.engines.paged.shared_prefixes import (
    ALIGNMENT_TOKENS,
    PrefixGroup,
    PrefixSharing,
    Reader,
)

# A shorter part would cost more to start and to merge than it saves.
_LEAST_PART_TOKENS = 128
# With very few streams the GPU is nearly empty, and only the time of one part counts.
_LEAST_PART_TOKENS_PER_STREAM = 32
# To start a part of a shared prefix and to merge its results costs about as much as this reading.
_PREFIX_PART_OVERHEAD_TOKENS = 384
# Splitting shared prefixes adds at most this many parts for each program.
_MOST_PREFIX_WAVES = 4
# A graph has room for this many slots for each row, besides those that splitting adds.
_SLOTS_PER_ROW = 4


@dataclass(slots=True)
class _Span(Reader):
    """A reader, and how its context is divided."""

    first_row: int
    # Those of its context that no group reads for it, the new ones included.
    own_tokens: int
    # The indices of its groups, outermost first.
    groups: tuple[int, ...] = ()
    prefix_parts: int = 0
    own_parts: int = 1
    first_merge: int = 0
    first_own_slot: int = NO_SLOT


@dataclass(slots=True)
class _BlockTables:
    block_tokens: int
    blocks: "array[int]" = field(default_factory=lambda: array("i"))

    def add(self, blocks: list[int], start: int, end: int) -> int:
        """Keep the blocks of these positions only. Returns where the whole table would start."""
        first = start // self.block_tokens
        table = len(self.blocks) - first
        self.blocks.fromlist(blocks[first : -(-end // self.block_tokens)])
        return table


@dataclass(frozen=True)
class Packer:
    block_tokens: int
    tile_rows: int
    # The most rows of one sequence that share a reading of its context.
    part_rows: int
    # How many parts keep the whole GPU busy.
    target_parts: int
    # The same two for the parts of a shared prefix.
    prefix_rows: int
    target_prefix_parts: float
    sharing: PrefixSharing | None

    def capacity(self, rows: int, tiles: int, sequences: int, *, with_prefixes: bool) -> Layout:
        """A layout with room for all but the rarest steps of so many rows, tiles and sequences."""
        parts = sequences + self.target_parts
        # Of contexts that have several parts. Rounding adds a third.
        split_parts = self.target_parts * 4 // 3 + 1
        split_rows = min(rows, split_parts // 2 * self.part_rows)
        slots = split_parts * self.part_rows
        if not with_prefixes:
            return Layout(rows, tiles, parts, 0, split_rows, slots)
        added_parts = self._most_added_prefix_parts
        slots += _SLOTS_PER_ROW * rows + added_parts * self.prefix_rows
        return Layout(rows, tiles, parts, rows + added_parts, rows, slots)

    def pack(
        self, chunks: Sequence[Chunk], pad: Callable[[Layout], Layout] = lambda exact: exact
    ) -> tuple[Tensor, Layout]:
        """The step as int32 on the host. Padding reads and writes no KV."""
        rows, spans = self._rows(chunks)
        groups = self.sharing.groups(spans) if self.sharing else []
        part_counts = self._split_prefixes(groups, spans)
        self._split_contexts([span for span in spans if not span.is_prompt])
        merges, slots = _assign_slots(spans)
        tables = _BlockTables(self.block_tokens)
        tiles, parts = self._own_work(spans, tables)
        prefix_parts = self._prefix_work(groups, part_counts, spans, tables)

        # Each is a flat list of its records' fields, which is the quickest kind to build.
        lists = list(zip((rows, tiles, parts, prefix_parts, merges), RECORD_FIELDS, strict=True))
        exact = Layout._make([*(len(values) // fields for values, fields in lists), slots])
        layout, packed = pad(exact), array("i")
        rows += [0, 0, -1, NO_ADAPTER] * (layout.rows - exact.rows)
        for (values, fields), count in zip(lists, layout, strict=False):
            packed.fromlist(values)
            packed += array("i", [0]) * (count * fields - len(values))
        return torch.frombuffer(packed + tables.blocks, dtype=torch.int32), layout

    @property
    def _most_added_prefix_parts(self) -> int:
        return math.ceil(_MOST_PREFIX_WAVES * self.target_prefix_parts)

    def _rows(self, chunks: Sequence[Chunk]) -> tuple[list[int], list[_Span]]:
        rows: list[int] = []
        spans: list[_Span] = []
        block_tokens, part_rows, row, last = self.block_tokens, self.part_rows, 0, None
        for chunk in chunks:
            blocks, start, count = chunk.blocks, chunk.start, len(chunk.tokens)
            # Drafts come as chunks that go on from the one before.
            goes_on = last is not None and blocks is last.blocks and start == last.own_tokens
            if last and goes_on and last.tokens + count <= part_rows:
                last.tokens, last.own_tokens = last.tokens + count, start + count
            else:
                last = _Span(blocks, start, count, count > part_rows, row, start + count)
                spans.append(last)
            row, slot = row + count, chunk.adapter_slot
            for position, token in enumerate(chunk.tokens, start):
                rows += (token, position, blocks[position // block_tokens], slot)
        return rows, spans

    def _split_prefixes(self, groups: Sequence[PrefixGroup], spans: Sequence[_Span]) -> list[int]:
        """Returns the number of parts of each group's prefix, and tells the members."""
        if not groups:
            return []
        lengths = [group.end - group.start for group in groups]
        rows = [sum([spans[member].tokens for member in each.members]) for each in groups]
        part_tokens = self._prefix_part_tokens(lengths, [-(-n // self.prefix_rows) for n in rows])
        counts = [-(-length // part_tokens) for length in lengths]
        for index, (group, count) in enumerate(zip(groups, counts, strict=True)):
            for member in group.members:
                span = spans[member]
                span.groups += (index,)
                span.own_tokens -= group.end - group.start
                span.prefix_parts += count
        return counts

    def _prefix_part_tokens(self, lengths: Sequence[int], tiles: Sequence[int]) -> int:
        """The length at which the programs, which take the parts in waves, finish soonest."""
        most_parts, units = (
            sum(tiles) + self._most_added_prefix_parts,
            max(lengths) // ALIGNMENT_TOKENS,
        )
        times: dict[int, int] = {}
        for count in range(1, units + 1):
            tokens = -(-units // count) * ALIGNMENT_TOKENS
            parts = sum(
                [n * -(-length // tokens) for length, n in zip(lengths, tiles, strict=True)]
            )
            if parts > most_parts:
                break
            waves = math.ceil(parts / self.target_prefix_parts)
            times[tokens] = waves * (tokens + _PREFIX_PART_OVERHEAD_TOKENS)
        return min(times, key=times.__getitem__)

    def _split_contexts(self, spans: Sequence[_Span]) -> None:
        # Sized by the whole batch, so that one long context among short ones is split.
        all_tokens = sum([span.own_tokens for span in spans])
        least_tokens = min(_LEAST_PART_TOKENS, _LEAST_PART_TOKENS_PER_STREAM * len(spans))
        part_tokens = max(least_tokens, -(-all_tokens // self.target_parts))
        half = part_tokens // 2
        for span in spans:
            span.own_parts = (span.own_tokens + half) // part_tokens or 1

    def _own_work(
        self, spans: Iterable[_Span], tables: _BlockTables
    ) -> tuple[list[int], list[int]]:
        """Those with the most to read start first, so that the last wave is a short one."""
        tiles: list[tuple[int, tuple[int, ...]]] = []
        parts: list[int] = []
        for span in sorted(spans, key=attrgetter("own_tokens"), reverse=True):
            start, rows, row, slot = span.start, span.tokens, span.first_row, span.first_own_slot
            end = start + rows
            shared = end - span.own_tokens
            table = tables.add(span.blocks, shared, end)
            if span.is_prompt:
                for at in range(0, rows, self.tile_rows):
                    size, slot_at = min(self.tile_rows, rows - at), slot + at if shared else NO_SLOT
                    tile = (row + at, size, start + at, table, start, shared, slot_at, 0)
                    tiles.append((start + at - shared, tile))
            elif (count := span.own_parts) == 1:
                parts += (row, end, table, 0, 1, rows, shared, slot)
            else:
                for index in range(count):
                    parts += (row, end, table, index, count, rows, shared, slot + index * rows)
        return [field for tile in _longest_first(tiles) for field in tile], parts

    def _prefix_work(
        self,
        groups: Sequence[PrefixGroup],
        part_counts: Sequence[int],
        spans: Sequence[_Span],
        tables: _BlockTables,
    ) -> list[int]:
        parts: list[tuple[int, tuple[int, ...]]] = []
        for index, ((start, end, members), count) in enumerate(
            zip(groups, part_counts, strict=True)
        ):
            leader = spans[members[0]]
            table = tables.add(leader.blocks, start, end)
            parts_before = sum(part_counts[outer] for outer in leader.groups if outer < index)
            first_merge = min([spans[member].first_merge for member in members])
            rows = sum([spans[member].tokens for member in members])
            units = (end - start) // ALIGNMENT_TOKENS
            for part in range(count):
                low, high = (
                    start + units * n // count * ALIGNMENT_TOKENS for n in (part, part + 1)
                )
                for at in range(0, rows, self.prefix_rows):
                    size = min(self.prefix_rows, rows - at)
                    record = (first_merge + at, size, table, low, high, parts_before + part, 0)
                    parts.append((high - low, record))
        return [field for part in _longest_first(parts) for field in (*part, len(parts))]


def _assign_slots(spans: Iterable[_Span]) -> tuple[list[int], int]:
    """The merges, in an order that keeps each group's rows together, and the number of slots."""
    merges: list[int] = []
    merged_rows = slots = 0
    merged = [span for span in spans if span.prefix_parts or span.own_parts > 1]
    for span in sorted(merged, key=attrgetter("groups")):
        rows, count = span.tokens, span.prefix_parts + span.own_parts
        span.first_merge, span.first_own_slot = merged_rows, slots + span.prefix_parts * rows
        for at in range(rows):
            merges += (span.first_row + at, slots + at, count, rows)
        merged_rows, slots = merged_rows + rows, slots + count * rows
    return merges, slots


def _longest_first(work: list[tuple[int, tuple[int, ...]]]) -> list[tuple[int, ...]]:
    return [record for _, record in sorted(work, key=itemgetter(0), reverse=True)]
