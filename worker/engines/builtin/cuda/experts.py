# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""A mixture of experts as two grouped matrix multiplications.

The grid has room for any routing, and each program finds its own work from the experts' counts.
A launch therefore depends on the number of rows alone, and can be replayed in a CUDA graph. The
weights of an expert that has no rows are never read.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from worker.engines.builtin.cuda import dependent_launch, fused
from worker.engines.builtin.cuda.dependent_launch import start_next_kernel, wait_for_inputs
from worker.engines.builtin.cuda.expert_tiling import Tile, choose_tiles
from worker.engines.builtin.cuda.fused import HALF_MAX
from worker.engines.builtin.cuda.routing import Dispatch, route
from worker.engines.builtin.experts import ExpertStack
from worker.engines.builtin.families.family import ExpertLayout
from worker.engines.builtin.linear import Linear, Scaled
from worker.engines.builtin.mlp import Activation, Lora


class GroupedMlp:
    # The router needs the rows as they are, so they are quantised here.
    is_fp8 = False

    def __init__(
        self, router: Tensor, gate_up: ExpertStack, down: ExpertStack, layout: ExpertLayout
    ) -> None:
        self.router = router
        self.layout = layout
        # Each output of the gate goes beside its partner, so that any tile holds both.
        halves = gate_up.values.view(torch.uint8).chunk(2, dim=1)
        paired = torch.stack(halves, dim=2).flatten(1, 2).view(gate_up.values.dtype)
        self.gate_up = ExpertStack(paired, gate_up.scales)
        self.down = down
        # How many rows each expert had in the latest step.
        self.counts = router.new_zeros(layout.count, dtype=torch.int32)

    @property
    def linears(self) -> dict[str, Linear]:
        return {}

    def __call__(self, rows: Scaled, ops: Activation, lora: Lora, padding: Tensor | None) -> Scaled:
        """The result is [row, choice, hidden], which `add_norm` adds up. Padding is not set."""
        (count, hidden), layout = rows.values.shape, self.layout
        dispatch = route(
            rows.values, self.router, layout, padding, self.counts, self.gate_up.is_fp8
        )
        pairs = count * layout.per_token
        first, second = choose_tiles(pairs / layout.count, self.down.values.element_size())
        gated = rows.values.new_empty(pairs, layout.intermediate_size)
        multiply_grouped(dispatch.rows, self.gate_up, dispatch, gated, first, gated=True)
        inner = fused.quantize(gated) if self.down.is_fp8 else Scaled(gated)
        terms = gated.new_empty(pairs, hidden)
        multiply_grouped(inner, self.down, dispatch, terms, second, gated=False)
        return Scaled(terms.view(count, layout.per_token, hidden))


def multiply_grouped(
    rows: Scaled, stack: ExpertStack, dispatch: Dispatch, out: Tensor, tile: Tile, *, gated: bool
) -> None:
    """Sets each pair's row of `out` to its row of `rows` times its expert's matrix.

    If `gated`, `rows` has a row for each token and the result goes through the SiLU gate.
    Otherwise it has a row for each pair, and the result is multiplied by the pair's weight.
    """
    (experts, outputs, inputs), pairs = stack.values.shape, len(out)
    _, scale_rows, scale_columns = (1, 1, 1) if stack.scales is None else stack.scales.shape
    depth, stages = tile.depth_bytes // stack.values.element_size(), tile.stages
    if scale_columns > 1:
        # One block is multiplied at a time, with as many bytes on their way as before.
        depth = inputs // scale_columns
        stages = stages * tile.depth_bytes // depth
    # Each expert that has rows may end in a tile that it does not fill.
    busy = min(experts, pairs)
    row_tiles = busy + (pairs - busy) // tile.rows
    weights = stack.values
    if tile.tma:
        weights = TensorDescriptor.from_tensor(weights.view(-1, inputs), [tile.outputs, depth])
    _multiply_grouped[(row_tiles * triton.cdiv(outputs, tile.outputs),)](
        *(rows.values, rows.row_scales, weights, stack.scales),
        *(dispatch.counts, dispatch.pairs, dispatch.weights, out, dispatch.pairs.shape[1]),
        GATED=gated,
        PAIRS_PER_ROW=pairs // len(rows.values),
        EXPERTS=experts,
        OUTPUTS=outputs,
        INPUTS=inputs,
        SCALE_ROWS=scale_rows,
        SCALE_COLUMNS=scale_columns,
        EXPERT_TILE=triton.next_power_of_2(experts),
        ROW_TILE=tile.rows,
        OUTPUT_TILE=tile.outputs,
        DEPTH=depth,
        TMA=tile.tma,
        SWAP=tile.swap,
        num_warps=tile.warps,
        num_stages=stages,
        launch_pdl=dependent_launch.ENABLED,
    )


@triton.jit(do_not_specialize=["pairs_stride"])
def _multiply_grouped(
    rows,
    row_scales,
    weights,
    weight_scales,
    counts,
    pairs,
    pair_weights,
    out,
    pairs_stride,
    GATED: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_COLUMNS: tl.constexpr,
    EXPERT_TILE: tl.constexpr,
    ROW_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    TMA: tl.constexpr,
    SWAP: tl.constexpr,
):
    """A program takes one tile of an expert's rows, and one tile of its outputs."""
    start_next_kernel()
    wait_for_inputs()
    OUTPUT_TILES: tl.constexpr = (OUTPUTS + OUTPUT_TILE - 1) // OUTPUT_TILE
    row_tile = tl.program_id(0) // OUTPUT_TILES
    first_output = tl.program_id(0) % OUTPUT_TILES * OUTPUT_TILE
    expert, first, count = _find_tile(counts, row_tile, EXPERTS, EXPERT_TILE, ROW_TILE)
    if first >= count:
        return
    places = first + tl.arange(0, ROW_TILE)
    is_real = places < count
    pair = tl.load(pairs + expert * pairs_stride + places, is_real, 0)
    row = pair // PAIRS_PER_ROW
    outputs = (first_output + tl.arange(0, OUTPUT_TILE)) % OUTPUTS
    if weight_scales is not None:
        # The scales are in the checkpoint's order, where all of the gate comes first.
        stored = outputs % 2 * (OUTPUTS // 2) + outputs // 2 if GATED else outputs
        scale_row = expert * SCALE_ROWS + stored // (OUTPUTS // SCALE_ROWS)
        scales_at = weight_scales + scale_row * SCALE_COLUMNS

    lanes = tl.arange(0, DEPTH)[None, :]
    rows_at = rows + row.to(tl.int64)[:, None] * INPUTS + lanes
    if not TMA:
        weights_at = weights + expert.to(tl.int64) * (OUTPUTS * INPUTS)
        weights_at += outputs[:, None] * INPUTS + lanes
    sums = tl.zeros([OUTPUT_TILE, ROW_TILE] if SWAP else [ROW_TILE, OUTPUT_TILE], tl.float32)
    for at in range(0, INPUTS, DEPTH):
        inside = lanes < (INPUTS - at if INPUTS % DEPTH else DEPTH)
        values = tl.load(rows_at + at, is_real[:, None] & inside, 0.0)
        if TMA:
            matrix = weights.load([expert * OUTPUTS + first_output, at])
        else:
            matrix = tl.load(weights_at + at, inside, 0.0)
        left, right = (matrix, values) if SWAP else (values, matrix)
        if SCALE_COLUMNS > 1:
            scales = tl.load(scales_at + at // DEPTH)
            sums += tl.dot(left, right.T) * (scales[:, None] if SWAP else scales[None, :])
        else:
            sums = tl.dot(left, right.T, sums, input_precision="ieee")
    if SWAP:
        sums = sums.T

    if weight_scales is not None:
        sums *= tl.load(row_scales + row)[:, None]
        if SCALE_COLUMNS == 1:
            sums *= tl.load(scales_at)[None, :]
    if GATED:
        gate, up = sums.reshape(ROW_TILE, OUTPUT_TILE // 2, 2).split()
        result = gate * tl.sigmoid(gate) * up
    else:
        result = sums * tl.load(pair_weights + pair, is_real, 0.0)[:, None]
    if out.dtype.element_ty == tl.float16:
        # A model's largest activations are here, and an infinite one would spoil the whole reply.
        result = tl.clamp(result, -HALF_MAX, HALF_MAX)
    SHRINK: tl.constexpr = 2 if GATED else 1
    columns = first_output // SHRINK + tl.arange(0, OUTPUT_TILE // SHRINK)[None, :]
    columns = tl.multiple_of(columns, [1, OUTPUT_TILE // SHRINK])
    out_at = out + pair.to(tl.int64)[:, None] * (OUTPUTS // SHRINK) + columns
    tl.store(out_at, result, is_real[:, None] & (columns < OUTPUTS // SHRINK))


@triton.jit
def _find_tile(
    counts, row_tile, EXPERTS: tl.constexpr, EXPERT_TILE: tl.constexpr, ROW_TILE: tl.constexpr
):
    """Returns the tile's expert, its first place among that expert's pairs, and their count."""
    experts = tl.arange(0, EXPERT_TILE)
    all_counts = tl.load(counts + experts, experts < EXPERTS, 0)
    tiles = tl.cdiv(all_counts, ROW_TILE)
    ends = tl.cumsum(tiles, 0)
    is_own = (ends - tiles <= row_tile) & (row_tile < ends)
    # One reduction finds all three, since a program waits for this before it reads anything.
    found = (experts.to(tl.int64) << 48) | ((row_tile - ends + tiles).to(tl.int64) << 24)
    found = tl.sum(tl.where(is_own, found | all_counts, 0))
    first = (found >> 24 & 0xFFFFFF).to(tl.int32) * ROW_TILE
    return (found >> 48).to(tl.int32), first, (found & 0xFFFFFF).to(tl.int32)
