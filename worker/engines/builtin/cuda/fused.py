# mypy: disable-error-code="no-untyped-def, untyped-decorator, assignment"
"""The memory-bound stages between linear layers, each fused into one pass over its rows.

Each applies the scales of the FP8 matmul before it, and quantises for the one after it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker.engines.builtin.cuda import dependent_launch
from worker.engines.builtin.cuda.dependent_launch import start_next_kernel, wait_for_inputs
from worker.engines.builtin.linear import FP8, FP8_MAX, LEAST_PEAK, Scaled

HALF_MAX = tl.constexpr(torch.finfo(torch.float16).max)
_SILU_TILE = 1024
# Of a row that is quantised. Loaded whole, a row takes all of an SM's registers.
_SILU_PIECE = 2048
_FP8_MAX = tl.constexpr(FP8_MAX)
_LEAST_PEAK = tl.constexpr(LEAST_PEAK)


def add_norm(
    update: Scaled, residual: Tensor, weight: Tensor, eps: float, fp8: bool, multiplier: float = 1
) -> Scaled:
    """Add `update`, times `multiplier`, to `residual` in place, and return the sum's RMSNorm.

    An update from experts is [row, term, column], and a row's terms are added up here.
    """
    rows, width = residual.shape
    terms = update.values.shape[1] if update.values.dim() == 3 else 1
    out, tile = _empty(residual, width, fp8), triton.next_power_of_2(width)
    _add_norm[(rows,)](
        *(*update, residual, weight, *out[:2], eps),
        *(multiplier, terms, width, tile),
        **_options(_warps(tile)),
    )
    return out


def silu_mul(gate_up: Scaled, fp8: bool) -> Scaled:
    rows, width = gate_up.values.shape[0], gate_up.values.shape[1] // 2
    out = _empty(gate_up.values, width, fp8)
    if fp8:
        _silu_mul_quantize[(rows,)](*gate_up, *out[:2], width, _SILU_PIECE, **_options(8))
    else:
        grid = (rows, triton.cdiv(width, _SILU_TILE))
        _silu_mul[grid](*gate_up, out.values, width, _SILU_TILE, **_options(_warps(_SILU_TILE)))
    return out


def quantize(values: Tensor) -> Scaled:
    rows, width = values.shape
    out, tile = _empty(values, width, fp8=True), triton.next_power_of_2(width)
    _quantize[(rows,)](values, *out[:2], width, tile, **_options(_warps(tile)))
    return out


def _empty(like: Tensor, width: int, fp8: bool) -> Scaled:
    rows = len(like)
    if not fp8:
        return Scaled(like.new_empty(rows, width))
    return Scaled(like.new_empty(rows, width, dtype=FP8), like.new_empty(rows, dtype=torch.float32))


def _options(warps: int) -> dict[str, int]:
    return {"num_warps": warps, "launch_pdl": dependent_launch.ENABLED}


def _warps(tile: int) -> int:
    return min(16, max(min(4, -(-tile // 256)), tile // 512))


@triton.jit
def _add_norm(
    update,
    row_scales,
    column_scales,
    residual,
    weight,
    out,
    out_scales,
    eps,
    MULTIPLIER: tl.constexpr,
    TERMS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    inside = columns < WIDTH
    start_next_kernel()
    gain = tl.load(weight + columns, inside, 0.0)
    wait_for_inputs()
    before = tl.load(residual + row * WIDTH + columns, inside, 0.0)
    added = _load(update, row_scales, column_scales, row * TERMS, columns, inside, WIDTH)
    for term in tl.static_range(1, TERMS):
        added += _load(update, None, None, row * TERMS + term, columns, inside, WIDTH)
    total = (added * MULTIPLIER + before).to(before.dtype)
    tl.store(residual + row * WIDTH + columns, total, inside)
    total = total.to(tl.float32)
    normed = total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * gain.to(tl.float32)
    _store(out, out_scales, row, columns, normed, WIDTH)


@triton.jit
def _silu_mul(gate_up, row_scales, column_scales, out, WIDTH: tl.constexpr, TILE: tl.constexpr):
    start_next_kernel()
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    gated = _gated(gate_up, row_scales, column_scales, row, columns, WIDTH)
    _store(out, None, row, columns, gated, WIDTH)


@triton.jit
def _silu_mul_quantize(
    gate_up, row_scales, column_scales, out, out_scales, WIDTH: tl.constexpr, PIECE: tl.constexpr
):
    """A row's scale needs all of it in one program."""
    PIECES: tl.constexpr = (WIDTH + PIECE - 1) // PIECE
    start_next_kernel()
    wait_for_inputs()
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, PIECE)
    pieces, peaks = (), tl.zeros([PIECE], tl.float32)
    for at in tl.static_range(PIECES):
        gated = _gated(gate_up, row_scales, column_scales, row, at * PIECE + lanes, WIDTH)
        pieces, peaks = pieces + (gated,), tl.maximum(peaks, tl.abs(gated))  # noqa: RUF005 (Triton)
    gain = _store_scale(out_scales, row, peaks)
    for at in tl.static_range(PIECES):
        _store(out, None, row, at * PIECE + lanes, saturate(pieces[at] * gain), WIDTH)


@triton.jit
def _gated(gate_up, row_scales, column_scales, row, columns, WIDTH: tl.constexpr):
    inside = columns < WIDTH
    gate = _load(gate_up, row_scales, column_scales, row, columns, inside, 2 * WIDTH)
    up = _load(gate_up, row_scales, column_scales, row, WIDTH + columns, inside, 2 * WIDTH)
    return gate * tl.sigmoid(gate) * up


@triton.jit
def _quantize(values, out, out_scales, WIDTH: tl.constexpr, TILE: tl.constexpr):
    start_next_kernel()
    wait_for_inputs()
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    loaded = _load(values, None, None, row, columns, columns < WIDTH, WIDTH)
    _store(out, out_scales, row, columns, loaded, WIDTH)


@triton.jit
def _load(values, row_scales, column_scales, row, columns, inside, WIDTH: tl.constexpr):
    loaded = tl.load(values + row * WIDTH + columns, inside, 0.0).to(tl.float32)
    if row_scales is not None:
        # Every row reads these, and they are twice its size: they should stay in the cache.
        gains = tl.load(column_scales + columns, inside, 0.0, eviction_policy="evict_last")
        loaded *= tl.load(row_scales + row) * gains
    return loaded


@triton.jit
def _store(out, out_scales, row, columns, values, WIDTH: tl.constexpr):
    """`values` must be 0 past the row's end."""
    if out_scales is not None:
        values = saturate(values * _store_scale(out_scales, row, tl.abs(values)))
    tl.store(out + row * WIDTH + columns, values, columns < WIDTH)


@triton.jit
def _store_scale(out_scales, row, magnitudes):
    """Returns what takes the row's values into FP8's range."""
    peak = tl.maximum(tl.max(magnitudes), _LEAST_PEAK)
    tl.store(out_scales + row, peak / _FP8_MAX)
    return _FP8_MAX / peak


@triton.jit
def saturate(values):
    return tl.clamp(values, -_FP8_MAX, _FP8_MAX).to(tl.float8e4nv)
