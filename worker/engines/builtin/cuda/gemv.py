# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""A linear layer for a single row, which takes only as long as reading its weights.

Each program loads a few rows of the weights into registers before it waits for its input. The
first programs thus read from memory while the small kernels before them run, which cuBLAS cannot.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker.engines.builtin.cuda import dependent_launch
from worker.engines.builtin.cuda.dependent_launch import start_next_kernel, wait_for_inputs

# Of the weights that one program holds, and that one of its warps holds.
_PROGRAM_BYTES = 16 * 1024
_WARP_BYTES = 8 * 1024
_LOAD_BYTES = 16


def gemv(
    row: Tensor, weight: Tensor, dtype: torch.dtype, scales: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """`row @ weight.T`, times the row's scale and each output's scale if there are `scales`."""
    outputs, inputs = weight.shape
    row_bytes = triton.next_power_of_2(inputs) * weight.itemsize
    output_tile = min(16, max(1, _PROGRAM_BYTES // row_bytes))
    warps = min(32, max(1, output_tile * row_bytes // _WARP_BYTES))
    vector = _LOAD_BYTES // weight.itemsize
    threads = max(1, min(32 * warps, row_bytes // _LOAD_BYTES))
    out = row.new_empty(1, outputs, dtype=dtype)
    _gemv[(triton.cdiv(outputs, output_tile),)](
        *(row, weight, *(scales or (None, None)), out),
        *(outputs, inputs, output_tile, threads, vector),
        num_warps=warps,
        launch_pdl=dependent_launch.ENABLED,
    )
    return out


@triton.jit
def _gemv(
    row,
    weight,
    row_scale,
    output_scales,
    out,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    THREADS: tl.constexpr,
    VECTOR: tl.constexpr,
):
    """In each piece of the inputs, a thread has one vector of each of the tile's outputs."""
    PIECE: tl.constexpr = THREADS * VECTOR
    PIECES: tl.constexpr = (INPUTS + PIECE - 1) // PIECE
    start_next_kernel()
    outputs = tl.program_id(0) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    # Past the last output, a program repeats it.
    read, lanes = tl.minimum(outputs, OUTPUTS - 1), tl.arange(0, PIECE)[None, :]
    weight += read.to(tl.int64)[:, None] * INPUTS
    pieces = ()
    for at in tl.static_range(PIECES):
        columns = at * PIECE + lanes
        piece = tl.load(weight + columns, columns < INPUTS, 0.0, eviction_policy="evict_first")
        pieces = pieces + (piece,)  # noqa: RUF005 (Triton)
    if output_scales is not None:
        gains = tl.load(output_scales + read)
    wait_for_inputs()

    sums = tl.zeros([OUTPUT_TILE, THREADS], tl.float32)
    for at in tl.static_range(PIECES):
        columns = at * PIECE + lanes
        values = tl.load(row + columns, columns < INPUTS, 0.0)
        products = pieces[at].to(tl.float32) * values.to(tl.float32)
        sums += tl.sum(tl.reshape(products, [OUTPUT_TILE, THREADS, VECTOR]), 2)
    totals = tl.sum(sums, 1)
    if output_scales is not None:
        totals *= gains * tl.load(row_scale)
    tl.store(out + outputs, totals, outputs < OUTPUTS)
