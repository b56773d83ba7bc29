# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""An FP8 MLP's first matrix multiplication and its SiLU gate, as one kernel for many rows.

The gate's and the up projection's outputs are a step's largest tensor. Here they stay in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from worker.engines.builtin.cuda import dependent_launch
from worker.engines.builtin.cuda.dependent_launch import start_next_kernel, wait_for_inputs
from worker.engines.builtin.linear import Scaled

# With fewer rows, cuBLAS and a separate gate are as fast. These were all measured on an H100.
LEAST_ROWS = 640
_TILE = 128
_STAGES = 4
# Programs that run together take this many tiles of rows, which then stay in the L2 cache.
_GROUP_TILES = 16


def gated_matmul(rows: Scaled, weight: Scaled, programs: int) -> Tensor:
    """SiLU of the first half of `rows @ weight.T`, times its second half.

    The result is in bfloat16 whatever the model's dtype is, so that it cannot overflow.
    """
    (count, inputs), width = rows.values.shape, len(weight.values) // 2
    out = rows.values.new_empty(count, width, dtype=torch.bfloat16)
    _gated_matmul[(programs,)](
        TensorDescriptor.from_tensor(rows.values, [_TILE, _TILE]),
        TensorDescriptor.from_tensor(weight.values.view(2, width, inputs), [2, _TILE, _TILE]),
        TensorDescriptor.from_tensor(out, [_TILE, _TILE]),
        *(rows.row_scales, weight.row_scales, count, width, inputs, _TILE, _GROUP_TILES),
        num_warps=8,
        num_stages=_STAGES,
        launch_pdl=dependent_launch.ENABLED,
    )
    return out


@triton.jit(do_not_specialize=["row_count"])
def _gated_matmul(
    rows,
    weight,
    out,
    row_scales,
    weight_scales,
    row_count,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE: tl.constexpr,
    GROUP_TILES: tl.constexpr,
):
    """A program takes one tile of the result after another, and loads the next while it stores."""
    COLUMN_TILES: tl.constexpr = (WIDTH + TILE - 1) // TILE
    GROUP: tl.constexpr = GROUP_TILES * COLUMN_TILES
    start_next_kernel()
    wait_for_inputs()
    row_tiles, lanes = tl.cdiv(row_count, TILE), tl.arange(0, TILE)
    tiles = row_tiles * COLUMN_TILES
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        group_start = tile // GROUP * GROUP_TILES
        height = tl.minimum(row_tiles - group_start, GROUP_TILES)
        row, column = (group_start + tile % GROUP % height) * TILE, tile % GROUP // height * TILE
        sums = tl.zeros([TILE, 2 * TILE], tl.float32)
        for at in range(0, INPUTS, TILE):
            # One wide matrix instruction is far faster than one for each half.
            halves = weight.load([0, column, at]).reshape(2 * TILE, TILE)
            sums = tl.dot(rows.load([row, at]), halves.T, sums)
        gate, up = sums.reshape(TILE, 2, TILE).permute(0, 2, 1).split()
        row_gains = tl.load(row_scales + row + lanes, row + lanes < row_count, 0.0)[:, None]
        gains, inside = weight_scales + column + lanes, column + lanes < WIDTH
        gate *= row_gains * tl.load(gains, inside, 0.0)[None, :]
        up *= row_gains * tl.load(gains + WIDTH, inside, 0.0)[None, :]
        out.store([row, column], (gate * tl.sigmoid(gate) * up).to(tl.bfloat16))
