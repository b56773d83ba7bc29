"""Divides a step's attention among the GPU's programs, and packs the step for the kernels.

A row whose context is read in several parts gets a partial result from each, in a slot of its own.
Its slots are a fixed stride apart: first those of its shared prefixes, then those of the rest.
"""

import math
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import itemgetter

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
# To start a part of a shared prefix and to merge its results costs about as much as this reading.
_PREFIX_PART_OVERHEAD_TOKENS = 384
# Splitting shared prefixes adds at most this many parts for each program.
_MOST_PREFIX_WAVES = 4
# A graph has room for this many slots for each row, besides those that splitting adds.
_SLOTS_PER_ROW = 4

_Record = tuple[int, ...]


@dataclass(slots=True)
class _Span:
    """How one reader's context is divided."""

    reader: Reader
    first_row: int
    # The indices of its groups, outermost first.
    groups: tuple[int, ...] = ()
    shared_tokens: int = 0
    prefix_parts: int = 0
    own_parts: int = 1
    first_merge: int = 0
    first_own_slot: int = NO_SLOT

    @property
    def own_tokens(self) -> int:
        return self.reader.start + self.reader.tokens - self.shared_tokens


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
        groups = self.sharing.groups([span.reader for span in spans]) if self.sharing else []
        part_counts = self._split_prefixes(groups, spans)
        self._split_contexts([span for span in spans if not span.reader.is_prompt])
        merges, slots = _assign_slots(spans)
        tables = _BlockTables(self.block_tokens)
        tiles, parts = self._own_work(spans, tables)
        prefix_parts = self._prefix_work(groups, part_counts, spans, tables)

        lists = (rows, tiles, parts, prefix_parts, merges)
        layout = pad(
            Layout(len(rows), len(tiles), len(parts), len(prefix_parts), len(merges), slots)
        )
        rows += [(0, 0, -1, NO_ADAPTER)] * (layout.rows - len(rows))
        packed = array("i")
        for records, count, fields in zip(lists, layout, RECORD_FIELDS, strict=False):
            packed.fromlist(list(chain.from_iterable(records)))
            packed += array("i", [0]) * ((count - len(records)) * fields)
        return torch.frombuffer(packed + tables.blocks, dtype=torch.int32), layout

    @property
    def _most_added_prefix_parts(self) -> int:
        return math.ceil(_MOST_PREFIX_WAVES * self.target_prefix_parts)

    def _rows(self, chunks: Sequence[Chunk]) -> tuple[list[_Record], list[_Span]]:
        rows: list[_Record] = []
        spans: list[_Span] = []
        block_tokens, last = self.block_tokens, Reader([], 0, 0)
        for chunk in chunks:
            blocks, start, count = chunk.blocks, chunk.start, len(chunk.tokens)
            # Drafts come as chunks that go on from the one before.
            goes_on = blocks is last.blocks and start == last.start + last.tokens
            if goes_on and last.tokens + count <= self.part_rows:
                spans[-1].reader = last = Reader(blocks, last.start, last.tokens + count)
            else:
                last = Reader(blocks, start, count, count > self.part_rows)
                spans.append(_Span(last, len(rows)))
            for position, token in enumerate(chunk.tokens, start):
                rows.append((token, position, blocks[position // block_tokens], chunk.adapter_slot))
        return rows, spans

    def _split_prefixes(self, groups: Sequence[PrefixGroup], spans: Sequence[_Span]) -> list[int]:
        """Returns the number of parts of each group's prefix, and tells the members."""
        if not groups:
            return []
        lengths = [group.end - group.start for group in groups]
        rows = [sum([spans[member].reader.tokens for member in each.members]) for each in groups]
        part_tokens = self._prefix_part_tokens(lengths, [-(-n // self.prefix_rows) for n in rows])
        counts = [-(-length // part_tokens) for length in lengths]
        for index, (group, count) in enumerate(zip(groups, counts, strict=True)):
            for member in group.members:
                span = spans[member]
                span.groups += (index,)
                span.shared_tokens = group.end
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
        lengths = [span.own_tokens for span in spans]
        part_tokens = max(_LEAST_PART_TOKENS, -(-sum(lengths) // self.target_parts))
        for span, length in zip(spans, lengths, strict=True):
            span.own_parts = (length + part_tokens // 2) // part_tokens or 1

    def _own_work(
        self, spans: Iterable[_Span], tables: _BlockTables
    ) -> tuple[list[_Record], list[_Record]]:
        """Those with the most to read start first, so that the last wave is a short one."""
        tiles: list[tuple[int, _Record]] = []
        parts: list[tuple[int, _Record]] = []
        for span in spans:
            blocks, start, rows, is_prompt = span.reader
            end, shared = start + rows, span.shared_tokens
            row, slot, table = span.first_row, span.first_own_slot, tables.add(blocks, shared, end)
            if is_prompt:
                for at in range(0, rows, self.tile_rows):
                    size, slot_at = min(self.tile_rows, rows - at), slot + at if shared else NO_SLOT
                    tile = (row + at, size, start + at, table, start, shared, slot_at, 0)
                    tiles.append((start + at - shared, tile))
            else:
                count = span.own_parts
                for index in range(count):
                    part = (row, end, table, index, count, rows, shared, slot + index * rows)
                    parts.append(((end - shared) // count, part))
        return _longest_first(tiles), _longest_first(parts)

    def _prefix_work(
        self,
        groups: Sequence[PrefixGroup],
        part_counts: Sequence[int],
        spans: Sequence[_Span],
        tables: _BlockTables,
    ) -> list[_Record]:
        parts: list[tuple[int, _Record]] = []
        for index, ((start, end, members), count) in enumerate(
            zip(groups, part_counts, strict=True)
        ):
            leader = spans[members[0]]
            table = tables.add(leader.reader.blocks, start, end)
            parts_before = sum(part_counts[outer] for outer in leader.groups if outer < index)
            first_merge = min([spans[member].first_merge for member in members])
            rows = sum([spans[member].reader.tokens for member in members])
            units = (end - start) // ALIGNMENT_TOKENS
            for part in range(count):
                low, high = (
                    start + units * n // count * ALIGNMENT_TOKENS for n in (part, part + 1)
                )
                for at in range(0, rows, self.prefix_rows):
                    size = min(self.prefix_rows, rows - at)
                    record = (first_merge + at, size, table, low, high, parts_before + part, 0)
                    parts.append((high - low, record))
        return [(*record, len(parts)) for record in _longest_first(parts)]


def _assign_slots(spans: Iterable[_Span]) -> tuple[list[_Record], int]:
    """The merges, in an order that keeps each group's rows together, and the number of slots."""
    merges: list[_Record] = []
    slots = 0
    merged = [span for span in spans if span.prefix_parts + span.own_parts > 1]
    for span in sorted(merged, key=lambda span: span.groups):
        rows, count = span.reader.tokens, span.prefix_parts + span.own_parts
        span.first_merge, span.first_own_slot = len(merges), slots + span.prefix_parts * rows
        merges += [(span.first_row + at, slots + at, count, rows) for at in range(rows)]
        slots += count * rows
    return merges, slots


def _longest_first(work: list[tuple[int, _Record]]) -> list[_Record]:
    return [record for _, record in sorted(work, key=itemgetter(0), reverse=True)]
