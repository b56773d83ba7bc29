# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Chooses each row's experts and lists each expert's rows, with no sort and no help from the host.

A row and one of its experts make a pair, whose number is `row * per_token + choice`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker.engines.builtin.cuda import dependent_launch
from worker.engines.builtin.cuda.dependent_launch import start_next_kernel, wait_for_inputs
from worker.engines.builtin.cuda.fused import saturate
from worker.engines.builtin.families.family import ExpertLayout
from worker.engines.builtin.linear import FP8, FP8_MAX, LEAST_PEAK, Scaled

# Up to this many rows, small tiles spread the reading of the router's weights over more SMs.
_FEW_ROWS = 512
# Of a row that is quantised. With one warp, choosing needs no barrier.
_VALUES_PER_WARP = 2048
_FP8_MAX = tl.constexpr(FP8_MAX)
_LEAST_PEAK = tl.constexpr(LEAST_PEAK)
_LOWEST_SCORE = tl.constexpr(torch.finfo(torch.float32).min)


class Dispatch(NamedTuple):
    rows: Scaled  # As the experts take them.
    counts: Tensor  # [expert]: how many pairs it has
    # [expert, row]: the numbers of those pairs. Their order varies, and no result depends on it.
    pairs: Tensor
    weights: Tensor  # [pair], in float32


def route(
    rows: Tensor,
    router: Tensor,
    layout: ExpertLayout,
    padding: Tensor | None,
    counts: Tensor,
    fp8: bool,
) -> Dispatch:
    """Rows for which `padding` is negative get no experts. `counts` is overwritten."""
    (count, width), experts = rows.shape, layout.count
    scores = rows.new_empty(count, experts, dtype=torch.float32)
    taken = Scaled(rows)
    if fp8:
        taken = Scaled(torch.empty_like(rows, dtype=FP8), scores.new_empty(count))
    out = Dispatch(
        rows=taken,
        counts=counts,
        pairs=rows.new_empty(experts, count, dtype=torch.int32),
        weights=scores.new_empty(count * layout.per_token),
    )
    tile, depth_bytes = (16, 1024) if count <= _FEW_ROWS else (64, 256)
    _score[(triton.cdiv(experts, tile), triton.cdiv(count, tile))](
        *(rows, router, scores, out.counts, count),
        *(experts, width, tile, depth_bytes // rows.element_size()),
        num_stages=4,
        launch_pdl=dependent_launch.ENABLED,
    )
    width_tile = triton.next_power_of_2(width)
    _choose[(count, 1 + fp8)](
        *(scores, padding, out.counts, out.pairs, out.weights, rows, *taken[:2]),
        PADDING_STRIDE=0 if padding is None else padding.stride(0),
        EXPERTS=experts,
        PER_TOKEN=layout.per_token,
        RENORMALIZE=layout.renormalize,
        WIDTH=width,
        EXPERT_TILE=triton.next_power_of_2(experts),
        WIDTH_TILE=width_tile,
        num_warps=triton.cdiv(width_tile, _VALUES_PER_WARP) if fp8 else 1,
        launch_pdl=dependent_launch.ENABLED,
    )
    return out


@triton.jit(do_not_specialize=["row_count"])
def _score(
    rows,
    router,
    scores,
    counts,
    row_count,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """The scores stay in float32, where two experts seldom tie. It also clears `counts`."""
    start_next_kernel()
    wait_for_inputs()
    experts = tl.program_id(0) * TILE + tl.arange(0, TILE)
    own = (tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE))[:, None]
    is_row, is_expert = own < row_count, experts < EXPERTS
    if tl.program_id(1) == 0:
        tl.store(counts + experts, 0, is_expert)
    sums = tl.zeros([TILE, TILE], tl.float32)
    for first in range(0, WIDTH, DEPTH):
        columns = first + tl.arange(0, DEPTH)[None, :]
        inside = columns < WIDTH
        values = tl.load(rows + own * WIDTH + columns, is_row & inside, 0.0)
        gains = tl.load(
            router + experts[:, None] * WIDTH + columns, is_expert[:, None] & inside, 0.0
        )
        sums = tl.dot(values, gains.T, sums, input_precision="ieee")
    tl.store(scores + own * EXPERTS + experts, sums, is_row & is_expert)


@triton.jit(do_not_specialize_on_alignment=["padding"])
def _choose(
    scores,
    padding,
    counts,
    pairs,
    weights,
    rows,
    quantized,
    row_scales,
    PADDING_STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    EXPERT_TILE: tl.constexpr,
    WIDTH_TILE: tl.constexpr,
):
    """One program chooses a row's experts. In FP8, a second one quantises the row meanwhile."""
    start_next_kernel()
    wait_for_inputs()
    row, experts = tl.program_id(0), tl.arange(0, EXPERT_TILE)
    if row_scales is not None:  # noqa: SIM102 (known when it is compiled)
        if tl.program_id(1) == 1:
            columns = tl.arange(0, WIDTH_TILE)
            at, inside = row.to(tl.int64) * WIDTH + columns, columns < WIDTH
            values = tl.load(rows + at, inside, 0.0).to(tl.float32)
            peak = tl.maximum(tl.max(tl.abs(values)), _LEAST_PEAK)
            tl.store(row_scales + row, peak / _FP8_MAX)
            tl.store(quantized + at, saturate(values * (_FP8_MAX / peak)), inside)
            return
    is_real = True if padding is None else tl.load(padding + row * PADDING_STRIDE) >= 0
    own = tl.load(scores + row * EXPERTS + experts, experts < EXPERTS, _LOWEST_SCORE)
    # A row of NaN must still choose different experts, and none past the last.
    own = tl.where(own > _LOWEST_SCORE, own, _LOWEST_SCORE)
    choices = tl.full([EXPERT_TILE], -1, tl.int32)
    for choice in tl.static_range(PER_TOKEN):
        best = tl.argmax(tl.where(choices < 0, own, float("-inf")), 0)
        choices = tl.where(experts == best, choice, choices)
    chosen = (choices >= 0) & is_real
    places = tl.atomic_add(counts + experts, 1, chosen, sem="relaxed")
    odds = tl.exp(own - tl.max(own))
    total = tl.sum(tl.where(choices >= 0, odds, 0.0) if RENORMALIZE else odds)
    pair = row * PER_TOKEN + choices
    tl.store(weights + pair, odds / total, chosen)
    tl.store(pairs + experts * tl.num_programs(0) + places, pair, chosen)
