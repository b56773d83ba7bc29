# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The memory-bound stages between matrix products, each fused into one pass over its rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker.engines.builtin.cuda.step import ROW_FIELDS

_SILU_TILE = 1024


def add_norm(update: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Add `update` to `residual` in place, and return the sum's RMSNorm."""
    rows, width = update.shape
    out = torch.empty_like(update)
    tile = triton.next_power_of_2(width)
    warps = min(16, max(1, tile // 512))
    _add_norm[(rows,)](update, residual, weight, out, eps, width, tile, num_warps=warps)
    return out


def silu_mul(gate_up: Tensor) -> Tensor:
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    _silu_mul[(rows, triton.cdiv(width, _SILU_TILE))](gate_up, out, width, _SILU_TILE)
    return out


def rotate_and_store(
    qkv: Tensor, qk_norm: Tensor | None, eps: float, rotations: Tensor, rows: Tensor, kv: Tensor
) -> None:
    """Normalise and rotate the queries in place, and put keys and values into one layer's `kv`."""
    _, _, kv_heads, block_tokens, head_dim = kv.shape
    group = qkv.shape[1] // (kv_heads * head_dim) - 2
    _rotate_and_store[(qkv.shape[0], kv_heads)](
        qkv,
        qk_norm,
        rotations,
        rows,
        kv,
        eps,
        ROW_FIELDS=ROW_FIELDS,
        BLOCK_STRIDE=kv.stride(0),
        BLOCK_TOKENS=block_tokens,
        KV_HEADS=kv_heads,
        GROUP=group,
        HEAD_DIM=head_dim,
        HEAD_TILE=triton.next_power_of_2(group),
        PAIR_TILE=triton.next_power_of_2(head_dim // 2),
        num_warps=1,
    )


@triton.jit
def _add_norm(update, residual, weight, out, eps, WIDTH: tl.constexpr, TILE: tl.constexpr):
    columns = tl.arange(0, TILE)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, inside).to(tl.float32)
    total = tl.load(update + at, inside, 0.0) + tl.load(residual + at, inside, 0.0)
    tl.store(residual + at, total, inside)
    total = total.to(tl.float32)
    tl.store(out + at, total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * gain, inside)


@triton.jit
def _silu_mul(gate_up, out, WIDTH: tl.constexpr, TILE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def _rotate_and_store(
    qkv,
    qk_norm,
    rotations,
    rows,
    kv,
    eps,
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
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position = tl.load(rows + row * ROW_FIELDS + 1)
    block = tl.load(rows + row * ROW_FIELDS + 2).to(tl.int64)
    pairs = tl.arange(0, PAIR_TILE)[None, :]
    heads = tl.arange(0, HEAD_TILE)[:, None]
    in_head = pairs < HALF
    in_group = in_head & (heads < GROUP)

    source = qkv + row * (GROUP + 2) * KV_HEADS * HEAD_DIM + pairs
    query = source + (kv_head * GROUP + heads) * HEAD_DIM
    key = source + (GROUP * KV_HEADS + kv_head) * HEAD_DIM
    value = key + KV_HEADS * HEAD_DIM
    q1, q2 = _load_halves(query, in_group, HALF)
    k1, k2 = _load_halves(key, in_head, HALF)
    v1, v2 = _load_halves(value, in_head, HALF)
    cos, sin = _load_halves(rotations + position * HEAD_DIM + pairs, in_head, HALF)
    if qk_norm is not None:
        q1, q2 = _norm_halves(q1, q2, qk_norm + pairs, in_head, eps, HALF)
        k1, k2 = _norm_halves(k1, k2, qk_norm + HEAD_DIM + pairs, in_head, eps, HALF)

    _store_halves(query, q1 * cos - q2 * sin, q2 * cos + q1 * sin, in_group, HALF)
    slot = kv_head * BLOCK_TOKENS + position % BLOCK_TOKENS
    target = kv + block * BLOCK_STRIDE + slot * HEAD_DIM + pairs
    is_real = in_head & (block >= 0)
    _store_halves(target, k1 * cos - k2 * sin, k2 * cos + k1 * sin, is_real, HALF)
    _store_halves(target + KV_HEADS * BLOCK_TOKENS * HEAD_DIM, v1, v2, is_real, HALF)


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
    first_gain, second_gain = _load_halves(weight, mask, HALF)
    return first * scale * first_gain, second * scale * second_gain
