"""A step as the kernels read it: lists of work, packed so that one copy takes them to the GPU."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple, Self

import torch
from torch import Tensor

from worker.engines.paged.runner import NO_ADAPTER, Chunk

# The integers in each record.
ROW_FIELDS = 4  # token, position, block (-1 in padding), adapter slot
# First row, rows (0 in padding), first position, where the block table starts, the chunk's start.
TILE_FIELDS = 8
# First row, context tokens, where the block table starts, index, of how many (0 in padding), rows.
PART_FIELDS = 8
# A shorter part would cost more to start and to merge than it saves.
_LEAST_PART_TOKENS = 128


class Layout(NamedTuple):
    """How many records of each kind a packed step has. Block tables fill the rest of it."""

    rows: int
    tiles: int
    parts: int

    @property
    def header_size(self) -> int:
        return self.rows * ROW_FIELDS + self.tiles * TILE_FIELDS + self.parts * PART_FIELDS


@dataclass(frozen=True)
class Step:
    """Views of one packed step. Each is 16-byte aligned, so Triton compiles for one case only."""

    rows: Tensor
    # A long chunk attends in tiles of its queries.
    tiles: Tensor
    # A few rows of one sequence attend in parts of its context, which are then merged.
    parts: Tensor
    block_tables: Tensor

    @classmethod
    def view(cls, packed: Tensor, layout: Layout) -> Self:
        tiles_at = layout.rows * ROW_FIELDS
        parts_at = tiles_at + layout.tiles * TILE_FIELDS
        return cls(
            rows=packed[:tiles_at].view(layout.rows, ROW_FIELDS),
            tiles=packed[tiles_at:parts_at].view(layout.tiles, TILE_FIELDS),
            parts=packed[parts_at : layout.header_size].view(layout.parts, PART_FIELDS),
            block_tables=packed[layout.header_size :],
        )

    @property
    def tokens(self) -> Tensor:
        return self.rows[:, 0]

    @property
    def adapter_slots(self) -> Tensor:
        return self.rows[:, 3]

    @property
    def padding(self) -> Tensor:
        return self.rows[:, 2]


@dataclass(frozen=True)
class Packer:
    block_tokens: int
    tile_rows: int
    # The most rows that share a reading of their context.
    part_rows: int
    # How many parts keep the whole GPU busy.
    target_parts: int

    @property
    def most_split_parts(self) -> int:
        """Those of contexts that have several. They come first, and rounding adds a third."""
        return self.target_parts * 4 // 3 + 1

    def most_parts(self, chunks: int) -> int:
        return chunks + self.target_parts

    def pack(
        self, chunks: Sequence[Chunk], pad: Callable[[Layout], Layout] = lambda exact: exact
    ) -> tuple[Tensor, Layout]:
        """The step as int32 on the host. Padding reads and writes no KV."""
        block_tokens = self.block_tokens
        rows: list[int] = []
        tiles: list[tuple[int, ...]] = []
        # Context tokens, first row, rows, and where the block table starts.
        groups: list[tuple[int, int, int, int]] = []
        tables = array("i")
        row, last_blocks = 0, None
        for chunk in chunks:
            tokens, start, blocks, table = chunk.tokens, chunk.start, chunk.blocks, len(tables)
            count, end, slot = len(tokens), start + len(tokens), chunk.adapter_slot
            tables.fromlist(blocks[: -(-end // block_tokens)])
            for position, token in enumerate(tokens, start):
                rows += (token, position, blocks[position // block_tokens], slot)
            if count > self.part_rows:
                tiles += [
                    (row + at - start, min(self.tile_rows, end - at), at, table, start, 0, 0, 0)
                    for at in range(start, end, self.tile_rows)
                ]
            else:
                # Drafts come as chunks that go on from the one before.
                goes_on = blocks is last_blocks and groups[-1][0] == start
                before = (
                    groups.pop()[2] if goes_on and groups[-1][2] + count <= self.part_rows else 0
                )
                groups.append((end, row - before, count + before, table))
            row, last_blocks = row + count, blocks if count <= self.part_rows else None
        # Those with the most context start first, so that the last wave is a short one.
        tiles.sort(key=itemgetter(2), reverse=True)
        groups.sort(reverse=True)
        parts = self._parts(groups)

        layout = pad(Layout(row, len(tiles), len(parts) // PART_FIELDS))
        packed = array("i", rows) + array("i", [0, 0, -1, NO_ADAPTER]) * (layout.rows - row)
        packed.fromlist([field for tile in tiles for field in tile])
        packed += array("i", [0] * TILE_FIELDS) * (layout.tiles - len(tiles)) + array("i", parts)
        packed += array("i", [0]) * (layout.header_size - len(packed)) + tables
        return torch.frombuffer(packed, dtype=torch.int32), layout

    def _parts(self, groups: Sequence[tuple[int, int, int, int]]) -> list[int]:
        # Sized by the whole batch, so that one long context among short ones is split.
        all_tokens = sum(group[0] for group in groups)
        part_tokens = max(_LEAST_PART_TOKENS, -(-all_tokens // self.target_parts))
        parts: list[int] = []
        for end, row, rows, table in groups:
            count = (end + part_tokens // 2) // part_tokens or 1
            for index in range(count):
                parts += (row, end, table, index, count, rows, 0, 0)
        return parts
