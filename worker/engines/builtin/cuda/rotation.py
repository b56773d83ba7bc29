# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Between the QKV projection and attention: norms, RoPE and KV cache writes, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker.engines.builtin.cuda import dependent_launch
from worker.engines.builtin.cuda.dependent_launch import start_next_kernel, wait_for_inputs
from worker.engines.builtin.cuda.fused import HALF_MAX, saturate
from worker.engines.builtin.cuda.step import ROW_FIELDS
from worker.engines.builtin.linear import FP8, Scaled


def rotate_and_store(
    qkv: Scaled,
    qk_norm: Tensor | None,
    eps: float,
    rotations: Tensor,
    rows: Tensor,
    kv: Tensor,
    kv_scales: tuple[float, float],
) -> Tensor:
    """Scale and rotate the queries, and put keys and values into one layer's `kv`.

    Returns `qkv`'s memory, with the queries ready for attention. Where `kv` is in FP8 it has the
    keys and values too, as they were stored but already widened.
    """
    _, _, kv_heads, block_tokens, head_dim = kv.shape
    group = qkv.values.shape[1] // (kv_heads * head_dim) - 2
    # The hardware widens FP8 to float16 in one instruction, and to bfloat16 in several.
    to_half = kv.dtype == FP8 and qkv.values.dtype == torch.bfloat16
    out = qkv.values.view(torch.float16) if to_half else qkv.values
    _rotate_and_store[(len(rows), kv_heads)](
        *qkv,
        out,
        qk_norm,
        rotations,
        rows,
        kv,
        eps,
        *kv_scales,
        ROW_FIELDS=ROW_FIELDS,
        BLOCK_STRIDE=kv.stride(0),
        BLOCK_TOKENS=block_tokens,
        KV_HEADS=kv_heads,
        GROUP=group,
        HEAD_DIM=head_dim,
        HEAD_TILE=triton.next_power_of_2(group),
        PAIR_TILE=triton.next_power_of_2(head_dim // 2),
        num_warps=1,
        launch_pdl=dependent_launch.ENABLED,
    )
    return out


@triton.jit
def _rotate_and_store(
    qkv,
    row_scales,
    column_scales,
    out,
    qk_norm,
    rotations,
    rows,
    kv,
    eps,
    key_scale,
    value_scale,
    ROW_FIELDS: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    PAIR_TILE: tl.constexpr,
):
    """A program takes one row's KV head, and the query heads that share it."""
    HALF: tl.constexpr = HEAD_DIM // 2
    start_next_kernel()
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position = tl.load(rows + row * ROW_FIELDS + 1)
    block = tl.load(rows + row * ROW_FIELDS + 2).to(tl.int64)
    pairs = tl.arange(0, PAIR_TILE)[None, :]
    heads = tl.arange(0, HEAD_TILE)[:, None]
    in_head = pairs < HALF
    in_group = in_head & (heads < GROUP)

    row_at = row * (GROUP + 2) * KV_HEADS * HEAD_DIM
    source, result = qkv + row_at, out + row_at
    query = (kv_head * GROUP + heads) * HEAD_DIM + pairs
    key = (GROUP * KV_HEADS + kv_head) * HEAD_DIM + pairs
    value = key + KV_HEADS * HEAD_DIM
    cos, sin = _load_halves(rotations + position * HEAD_DIM + pairs, in_head, HALF)
    wait_for_inputs()
    q1, q2 = _load_halves(source + query, in_group, HALF)
    k1, k2 = _load_halves(source + key, in_head, HALF)
    v1, v2 = _load_halves(source + value, in_head, HALF)
    if row_scales is not None:
        row_scale = tl.load(row_scales + row)
        q1, q2 = _scale_halves(q1, q2, row_scale, column_scales + query, in_group, HALF)
        k1, k2 = _scale_halves(k1, k2, row_scale, column_scales + key, in_head, HALF)
        v1, v2 = _scale_halves(v1, v2, row_scale, column_scales + value, in_head, HALF)
    if qk_norm is not None:
        q1, q2 = _norm_halves(q1, q2, qk_norm + pairs, in_head, eps, HALF)
        k1, k2 = _norm_halves(k1, k2, qk_norm + HEAD_DIM + pairs, in_head, eps, HALF)

    q1, q2 = q1 * cos - q2 * sin, q2 * cos + q1 * sin
    k1, k2 = k1 * cos - k2 * sin, k2 * cos + k1 * sin
    if out.dtype.element_ty != qkv.dtype.element_ty:
        q1, q2 = tl.clamp(q1, -HALF_MAX, HALF_MAX), tl.clamp(q2, -HALF_MAX, HALF_MAX)
    _store_halves(result + query, q1, q2, in_group, HALF)
    if kv.dtype.element_ty == tl.float8e4nv:
        k1, k2 = saturate(k1 / key_scale), saturate(k2 / key_scale)
        v1, v2 = saturate(v1 / value_scale), saturate(v2 / value_scale)
        _store_halves(result + key, k1.to(tl.float16), k2.to(tl.float16), in_head, HALF)
        _store_halves(result + value, _without_nan(v1), _without_nan(v2), in_head, HALF)
    slot = kv_head * BLOCK_TOKENS + position % BLOCK_TOKENS
    target = kv + block * BLOCK_STRIDE + slot * HEAD_DIM + pairs
    is_real = in_head & (block >= 0)
    _store_halves(target, k1, k2, is_real, HALF)
    _store_halves(target + KV_HEADS * BLOCK_TOKENS * HEAD_DIM, v1, v2, is_real, HALF)


@triton.jit
def _without_nan(values):
    """Attention reads past a chunk's end, where a weight of 0 would not hide NaN."""
    values = values.to(tl.float16)
    return tl.where(values == values, values, 0.0)


@triton.jit
def _load_halves(at, mask, HALF: tl.constexpr):
    return tl.load(at, mask, 0.0).to(tl.float32), tl.load(at + HALF, mask, 0.0).to(tl.float32)


@triton.jit
def _store_halves(at, first, second, mask, HALF: tl.constexpr):
    tl.store(at, first, mask)
    tl.store(at + HALF, second, mask)


@triton.jit
def _norm_halves(first, second, weight, mask, eps, HALF: tl.constexpr):
    scale = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / (2 * HALF) + eps)
    return _scale_halves(first, second, scale, weight, mask, HALF)


@triton.jit
def _scale_halves(first, second, scale, gains, mask, HALF: tl.constexpr):
    first_gain, second_gain = _load_halves(gains, mask, HALF)
    return first * scale * first_gain, second * scale * second_gain
