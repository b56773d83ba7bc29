"""A step as the kernels read it: lists of work, packed so that one copy takes them to the GPU."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from torch import Tensor

# The integers in each record. A `table` is where a block table starts, and a `slot` is where a
# partial result goes.
ROW_FIELDS = 4  # token, position, block (-1 in padding), adapter slot
# First row, rows (0 in padding), first position, table, the chunk's start, shared tokens, slot.
TILE_FIELDS = 8
# First row, context tokens, table, index, of how many (0 in padding), rows, shared tokens, slot.
PART_FIELDS = 8
# First merge, rows, table, start, end, index among the rows' slots, unused, how many the step has.
PREFIX_PART_FIELDS = 8
MERGE_FIELDS = 4  # row, first slot, slots (0 in padding), stride between the slots
RECORD_FIELDS = (ROW_FIELDS, TILE_FIELDS, PART_FIELDS, PREFIX_PART_FIELDS, MERGE_FIELDS)
NO_SLOT = -1


class Layout(NamedTuple):
    """How many records of each kind a packed step has. Block tables fill the rest of it."""

    rows: int
    tiles: int
    parts: int
    prefix_parts: int
    merges: int
    # Not records, but room for partial results.
    slots: int

    @property
    def header_size(self) -> int:
        return sum(count * fields for count, fields in zip(self, RECORD_FIELDS, strict=False))

    def holds(self, other: "Layout") -> bool:
        return all(needed <= room for needed, room in zip(other, self, strict=True))


@dataclass(frozen=True)
class Step:
    """Views of one packed step. Each is 16-byte aligned, so Triton compiles for one case only."""

    rows: Tensor
    # A long chunk attends in tiles of its queries.
    tiles: Tensor
    # A few rows of one sequence attend in parts of its context.
    parts: Tensor
    # Rows of many sequences attend together to a part of the prefix that they share.
    prefix_parts: Tensor
    # The rows that have several partial results.
    merges: Tensor
    block_tables: Tensor
    slots: int

    @classmethod
    def view(cls, packed: Tensor, layout: Layout) -> Self:
        shapes = list(zip(layout, RECORD_FIELDS, strict=False))
        records = packed[: layout.header_size].split_with_sizes([n * each for n, each in shapes])
        rows, tiles, parts, prefix_parts, merges = map(Tensor.view, records, shapes)
        tables = packed[layout.header_size :]
        return cls(rows, tiles, parts, prefix_parts, merges, tables, layout.slots)

    @property
    def tokens(self) -> Tensor:
        return self.rows[:, 0]

    @property
    def adapter_slots(self) -> Tensor:
        return self.rows[:, 3]

    @property
    def padding(self) -> Tensor:
        return self.rows[:, 2]
