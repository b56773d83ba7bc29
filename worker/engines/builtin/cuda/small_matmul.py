# mypy: disable-error-code="no-untyped-def, untyped-decorator, assignment"
"""A linear layer for a few rows, whose time is that of reading its weights.

A matrix instruction takes 64 lines of weights, and a layer has too few outputs to give every
multiprocessor that many. So each output's weights are cut into segments, each a line of its own,
and each row is cut likewise. A program multiplies every line by every segment of the rows, and
adds up the products whose segments match. This is split-K with no sums between programs.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker.engines.builtin.cuda import dependent_launch
from worker.engines.builtin.cuda.dependent_launch import start_next_kernel, wait_for_inputs

_LINES = 64
# The rows for which the kernel is compiled. With more than these, cuBLAS is as fast.
_ROW_TILES = (16, 32)
_TILE_BYTES = 256
# For a single row, a program holds all of its weights if an output has no more than this.
_MOST_HELD_BYTES = 16 * 1024
# About as many as an H100 has multiprocessors.
_ENOUGH_PROGRAMS = 128


class MatmulTiling(NamedTuple):
    row_tile: int
    segments: int
    input_tile: int
    # 0 for a program that loads all of its weights before it waits for its input.
    stages: int


@cache
def is_tuned_for(device: torch.device) -> bool:
    """The tilings were measured on an H100, and need as much shared memory as it has."""
    return torch.cuda.get_device_capability(device)[0] == 9


def choose_tiling(rows: int, weight: Tensor) -> MatmulTiling | None:
    """None if the kernel does not suit this many rows or these weights."""
    (outputs, inputs), value_bytes = weight.shape, weight.itemsize
    if not 0 < rows <= _ROW_TILES[-1] or value_bytes > 2:
        return None

    def tiling(row_tile: int, segments: int, stages: int) -> MatmulTiling | None:
        for tile_bytes in (_TILE_BYTES, _TILE_BYTES // 2):
            if not (inputs * value_bytes % (segments * tile_bytes) or outputs * segments % _LINES):
                return MatmulTiling(row_tile, segments, tile_bytes // value_bytes, stages)
        return None

    if rows == 1 and inputs * value_bytes <= _MOST_HELD_BYTES and (held := tiling(1, 16, 0)):
        return held
    row_tile = next(each for each in _ROW_TILES if each >= rows)
    is_narrow = outputs * 2 // _LINES < _ENOUGH_PROGRAMS
    segments = 4 if is_narrow and row_tile == _ROW_TILES[0] else 2
    # A program that has a multiprocessor to itself needs more loads under way.
    return tiling(row_tile, segments, 5 if outputs * segments // _LINES <= _ENOUGH_PROGRAMS else 3)


def small_matmul(
    rows: Tensor,
    weight: Tensor,
    tiling: MatmulTiling,
    dtype: torch.dtype,
    scales: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """`rows @ weight.T`, times each row's scale and each output's scale if there are `scales`."""
    outputs, inputs = weight.shape
    row_tile, segments, input_tile, stages = tiling
    out = rows.new_empty(len(rows), outputs, dtype=dtype)
    _small_matmul[(outputs * segments // _LINES,)](
        *(rows.contiguous(), weight, *(scales or (None, None)), out, len(rows)),
        *(outputs, inputs // segments, segments, _LINES, row_tile, input_tile, not stages),
        num_stages=max(1, stages),
        launch_pdl=dependent_launch.ENABLED,
    )
    return out


@triton.jit(do_not_specialize=["row_count"])
def _small_matmul(
    rows,
    weight,
    row_scales,
    output_scales,
    out,
    row_count,
    OUTPUTS: tl.constexpr,
    LENGTH: tl.constexpr,
    SEGMENTS: tl.constexpr,
    LINES: tl.constexpr,
    ROW_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    HOLDS_WEIGHTS: tl.constexpr,
):
    """`LENGTH` is that of a segment. With `HOLDS_WEIGHTS`, the first programs read their weights
    while the small kernels before them run."""
    OUTPUT_TILE: tl.constexpr = LINES // SEGMENTS
    TILES: tl.constexpr = LENGTH // INPUT_TILE
    start_next_kernel()
    lines, columns = tl.arange(0, LINES)[:, None], tl.arange(0, ROW_TILE * SEGMENTS)[None, :]
    inputs, is_real = tl.arange(0, INPUT_TILE), columns < row_count * SEGMENTS
    weight += tl.program_id(0).to(tl.int64) * LINES * LENGTH + lines * LENGTH + inputs[None, :]
    rows += columns * LENGTH + inputs[:, None]
    outputs = tl.program_id(0) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)[:, None]
    row_numbers = tl.arange(0, ROW_TILE)[None, :]
    if HOLDS_WEIGHTS:
        weight_tiles = _load_tiles(weight, TILES, INPUT_TILE, "evict_first")
    if output_scales is not None:
        gains = tl.load(output_scales + outputs)
    wait_for_inputs()
    if output_scales is not None:
        row_gains = tl.load(row_scales + row_numbers, row_numbers < row_count)

    products = tl.zeros([LINES, ROW_TILE * SEGMENTS], tl.float32)
    if HOLDS_WEIGHTS:
        row_tiles = _load_tiles(rows, TILES, INPUT_TILE, "")
        for at in tl.static_range(TILES):
            products = tl.dot(weight_tiles[at], row_tiles[at], products)
    else:
        for first in range(0, LENGTH, INPUT_TILE):
            weight_tile = tl.load(weight + first, eviction_policy="evict_first")
            products = tl.dot(weight_tile, tl.load(rows + first, is_real, 0.0), products)
    products = tl.where(lines % SEGMENTS == columns % SEGMENTS, products, 0.0)
    sums = tl.sum(tl.sum(tl.reshape(products, [OUTPUT_TILE, SEGMENTS, ROW_TILE, SEGMENTS]), 3), 1)
    if output_scales is not None:
        sums *= gains * row_gains
    tl.store(out + row_numbers * OUTPUTS + outputs, sums, row_numbers < row_count)


@triton.jit
def _load_tiles(first, TILES: tl.constexpr, STRIDE: tl.constexpr, EVICTION: tl.constexpr):
    tiles = ()
    for at in tl.static_range(TILES):
        tile = tl.load(first + at * STRIDE, eviction_policy=EVICTION)
        tiles = tiles + (tile,)  # noqa: RUF005 (Triton)
    return tiles
