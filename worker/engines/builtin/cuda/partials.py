# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The results of attention over parts of a context, and the kernel that merges them."""

from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker.engines.builtin.cuda import dependent_launch
from worker.engines.builtin.cuda.dependent_launch import (
    start_next_kernel,
    wait_for_inputs,
    wait_if_first,
)
from worker.engines.builtin.cuda.softmax import NO_SCORE
from worker.engines.builtin.cuda.step import MERGE_FIELDS, Step

# How many heads, and how many of their slots, a program loads at once. A few rows have many slots
# each, and the many rows of a step with shared prefixes have few.
_FEW_ROWS = 8
_FEW_ROWS_TILE = (1, 32)
_SHARED_PREFIX_TILE = (4, 4)
_USUAL_TILE = (1, 8)


class Partials(NamedTuple):
    # [slot, head, dimension]: the softmax average of the part's values, as they are stored.
    averages: Tensor
    # [slot, head]: the logarithm of the sum of the part's softmax weights, in base 2.
    log_sums: Tensor

    @classmethod
    def empty(cls, like: Tensor, slots: int, heads: int, dim_tile: int) -> Self:
        log_sums = like.new_empty(slots, heads, dtype=torch.float32)
        return cls(like.new_empty(slots, heads, dim_tile), log_sums)


def merge(step: Step, partials: Partials, value_scale: float, out: Tensor) -> None:
    """Set each row of `out` that has several partial results to their average."""
    rows, (_, heads, dim_tile) = len(step.merges), partials.averages.shape
    head_tile, slot_tile = _SHARED_PREFIX_TILE if len(step.prefix_parts) else _USUAL_TILE
    if rows <= _FEW_ROWS:
        head_tile, slot_tile = _FEW_ROWS_TILE
    _merge[(rows, triton.cdiv(heads, head_tile))](
        *(step.merges, *partials, out, value_scale),
        *(MERGE_FIELDS, heads, out.shape[1] // heads, dim_tile, head_tile, slot_tile),
        num_warps=1,
        launch_pdl=dependent_launch.ENABLED,
    )


@triton.jit
def store_partial(state, averages, log_sums, at, is_real):
    """`at` is each query's slot times the number of heads, plus its head."""
    weighted, total, peak = state
    dims = tl.arange(0, weighted.shape[1])[None, :]
    average_at = averages + at.to(tl.int64)[:, None] * weighted.shape[1] + dims
    tl.store(average_at, weighted * (1 / total[:, None]), is_real[:, None])
    tl.store(log_sums + at, peak + tl.log2(total), is_real)


@triton.jit
def _merge(
    merges,
    averages,
    log_sums,
    out,
    value_scale,
    MERGE_FIELDS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    SLOT_TILE: tl.constexpr,
):
    """A program takes a few heads of one row."""
    start_next_kernel()
    record = merges + tl.program_id(0) * MERGE_FIELDS
    row, first_slot = tl.load(record).to(tl.int64), tl.load(record + 1).to(tl.int64)
    count, stride = tl.load(record + 2), tl.load(record + 3)
    if count == 0:
        wait_if_first()
        return
    wait_for_inputs()
    # Past the last head, a program repeats it.
    heads = tl.minimum(tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE), HEADS - 1)[:, None]
    dims = tl.arange(0, DIM_TILE)[None, :]
    weighted = tl.zeros([HEAD_TILE, DIM_TILE], tl.float32)
    total = tl.zeros([HEAD_TILE, 1], tl.float32)
    peak = tl.full([HEAD_TILE, 1], NO_SCORE, tl.float32)
    for first in range(0, count, SLOT_TILE):
        indices = first + tl.arange(0, SLOT_TILE)[None, :]
        at, inside = (first_slot + indices * stride) * HEADS + heads, indices < count
        logs = tl.load(log_sums + at, inside, float("-inf"))
        average_at = averages + at[:, :, None] * DIM_TILE + dims[:, None, :]
        values = tl.load(average_at, inside[:, :, None], 0.0).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(logs, 1, keep_dims=True))
        weights, decay = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
        weighted = weighted * decay + tl.sum(values * weights[:, :, None], 1)
        total, peak = total * decay + tl.sum(weights, 1, keep_dims=True), new_peak
    result = weighted * (value_scale / total)
    tl.store(out + (row * HEADS + heads) * HEAD_DIM + dims, result, dims < HEAD_DIM)
