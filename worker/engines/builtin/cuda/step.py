"""A step as the kernels read it: lists of work, packed so that one copy takes them to the GPU."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from worker.engines.paged.runner import Chunk

# The integers in each record.
ROW_FIELDS = 4  # token, position, block (-1 in padding), unused
TILE_FIELDS = 4  # first row, rows, first position, where the block table starts
PART_FIELDS = 8  # row, context tokens, where the block table starts, index, of how many, unused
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
    # A chunk of several tokens attends in tiles of its queries.
    tiles: Tensor
    # A chunk of one token attends in parts of its context, which are then merged.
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


@dataclass(frozen=True)
class Packer:
    block_tokens: int
    tile_rows: int
    # How many parts keep the whole GPU busy.
    target_parts: int

    def decode_layout(self, sequences: int) -> Layout:
        """A layout that holds any step of up to `sequences` one-token chunks."""
        return Layout(rows=sequences, tiles=0, parts=sequences + self.target_parts)

    def pack(self, chunks: Sequence[Chunk], padded: Layout | None = None) -> tuple[Tensor, Layout]:
        """The step as int32 on the host. Padding reads and writes no KV."""
        block_tokens = self.block_tokens
        # Parts are sized by the whole batch, so that one long context among short ones is split.
        decode_tokens = sum(chunk.start + 1 for chunk in chunks if len(chunk.tokens) == 1)
        part_tokens = max(_LEAST_PART_TOKENS, -(-decode_tokens // self.target_parts))
        rows: list[int] = []
        parts: list[int] = []
        tiles: list[tuple[int, int, int, int]] = []
        tables = array("i")
        row = 0
        for chunk in chunks:
            tokens, start, blocks, table = chunk.tokens, chunk.start, chunk.blocks, len(tables)
            end = start + len(tokens)
            tables.fromlist(blocks[: -(-end // block_tokens)])
            if len(tokens) == 1:
                rows += (tokens[0], start, blocks[start // block_tokens], 0)
                count = (end + part_tokens // 2) // part_tokens or 1
                for index in range(count):
                    parts += (row, end, table, index, count, 0, 0, 0)
            else:
                for position, token in enumerate(tokens, start):
                    rows += (token, position, blocks[position // block_tokens], 0)
                for first in range(start, end, self.tile_rows):
                    tiles.append(
                        (row + first - start, min(self.tile_rows, end - first), first, table)
                    )
            row += len(tokens)
        # The tiles with the most context start first, so that the last wave is a short one.
        tiles.sort(key=lambda tile: -tile[2])

        layout = padded or Layout(row, len(tiles), len(parts) // PART_FIELDS)
        packed = array("i", rows) + array("i", [0, 0, -1, 0]) * (layout.rows - row)
        packed.fromlist([field for tile in tiles for field in tile] + parts)
        packed += array("i", [0]) * (layout.header_size - len(packed)) + tables
        return torch.frombuffer(packed, dtype=torch.int32), layout
