# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Attention over paged KV.

Every size that a kernel takes is a constant of the model, and all that changes between steps is in
the step's records. Each kernel is therefore compiled once, and can be replayed in a CUDA graph.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from worker.engines.builtin.cuda.softmax import NO_SCORE, empty_state, scan, scan_rows
from worker.engines.builtin.cuda.step import PART_FIELDS, TILE_FIELDS, Packer, Step
from worker.engines.builtin.cuda.tiling import LEAST_TILE, Tiling, decode_queries

_MERGE_TILE = 8


def attend(
    qkv: Tensor,
    kv: Tensor,
    out: Tensor,
    kv_scales: tuple[float, float],
    window: int | None,
    step: Step,
    tiling: Tiling,
    packer: Packer,
    score_scale: float | None = None,
) -> None:
    """Each row's queries over its sequence's part of one layer's `kv`. Padding rows are not set.

    `qkv` is as `rotate_and_store` returns it. `score_scale` is 1 / sqrt(head_dim) by default.
    """
    _, _, kv_heads, block_tokens, head_dim = kv.shape
    heads = qkv.shape[1] // head_dim - 2 * kv_heads
    group = heads // kv_heads
    dim_tile = max(LEAST_TILE, triton.next_power_of_2(head_dim))
    scales = (kv_scales[0] * math.log2(math.e) * (score_scale or head_dim**-0.5), kv_scales[1])
    shape = {
        "WINDOW": window or 0,
        "BLOCK_STRIDE": kv.stride(0),
        "BLOCK_TOKENS": block_tokens,
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "HEAD_DIM": head_dim,
        "DIM_TILE": dim_tile,
    }
    if tiles := step.tiles.shape[0]:
        own_rows = None
        if tiling.prefill_reads_own_rows and head_dim == dim_tile:
            own_rows = TensorDescriptor.from_tensor(qkv, [tiling.prefill_keys, head_dim])
        _prefill[(tiles * heads,)](
            *(qkv, own_rows, kv, step.tiles, step.block_tables, out, *scales),
            **shape,
            TILE_FIELDS=TILE_FIELDS,
            QUERY_TILE=tiling.prefill_rows,
            KEY_TILE=tiling.prefill_keys,
            num_warps=tiling.prefill_warps,
            num_stages=tiling.prefill_stages,
        )
    if parts := step.parts.shape[0]:
        split_parts, part_rows = min(parts, packer.most_split_parts), packer.part_rows
        partials = qkv.new_empty(split_parts, part_rows, heads, dim_tile, dtype=torch.float32)
        log_sums = qkv.new_empty(split_parts, part_rows, heads, dtype=torch.float32)
        _decode[(parts * kv_heads,)](
            *(qkv, kv, step.parts, step.block_tables, partials, log_sums, out, *scales),
            **shape,
            PART_FIELDS=PART_FIELDS,
            PART_ROWS=part_rows,
            QUERY_TILE=decode_queries(group),
            KEY_TILE=tiling.decode_keys,
            num_warps=tiling.decode_warps,
            num_stages=tiling.decode_stages,
        )
        _merge[(split_parts, heads)](
            *(step.parts, partials, log_sums, out),
            *(PART_FIELDS, part_rows, heads, head_dim, dim_tile, _MERGE_TILE),
            num_warps=1,
        )


@triton.jit
def _prefill(
    qkv,
    own_rows,
    kv,
    tiles,
    block_tables,
    out,
    scale,
    value_scale,
    WINDOW: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    TILE_FIELDS: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
):
    """A program takes one head of one tile of a chunk's rows.

    With `own_rows`, which is `qkv` in tiles, `kv` is read only for tiles that begin before the
    chunk does.
    """
    HEADS: tl.constexpr = KV_HEADS * GROUP
    tile, head = tiles + tl.program_id(0) // HEADS * TILE_FIELDS, tl.program_id(0) % HEADS
    first_row, row_count, first_position = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    table = block_tables + tl.load(tile + 3)
    if row_count == 0:
        return
    offsets, dims = tl.arange(0, QUERY_TILE), tl.arange(0, DIM_TILE)[None, :]
    rows = (first_row + offsets).to(tl.int64)[:, None]
    inside = (offsets[:, None] < row_count) & (dims < HEAD_DIM)
    queries = tl.load(qkv + (rows * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM + dims, inside, 0.0)
    positions, end = first_position + offsets, first_position + row_count
    keys = kv + head // GROUP * BLOCK_TOKENS * HEAD_DIM

    # Every query sees all of the whole tiles before the first one, so those need no mask.
    masked_from = first_position // KEY_TILE * KEY_TILE
    if WINDOW:
        masked_from = tl.maximum(first_position - WINDOW + 1, 0) // KEY_TILE * KEY_TILE
    own_from = end if own_rows is None else tl.cdiv(tl.load(tile + 4), KEY_TILE) * KEY_TILE

    state = empty_state(QUERY_TILE, DIM_TILE)
    if not WINDOW:
        state = scan(
            state, queries, positions, keys, table, 0, tl.minimum(masked_from, own_from),
            scale, False, WINDOW, BLOCK_STRIDE, BLOCK_TOKENS, KV_HEADS, HEAD_DIM, KEY_TILE,
        )  # fmt: skip
    state = scan(
        state, queries, positions, keys, table, masked_from, tl.minimum(end, own_from),
        scale, True, WINDOW, BLOCK_STRIDE, BLOCK_TOKENS, KV_HEADS, HEAD_DIM, KEY_TILE,
    )  # fmt: skip
    if own_rows is not None:
        row_of_0, column = first_row - first_position, (HEADS + head // GROUP) * HEAD_DIM
        if not WINDOW:
            state = scan_rows(
                state, queries, positions, own_rows, row_of_0, column, own_from, masked_from,
                scale, False, WINDOW, KV_HEADS, KEY_TILE,
            )  # fmt: skip
        state = scan_rows(
            state, queries, positions, own_rows, row_of_0, column,
            tl.maximum(masked_from, own_from), end, scale, True, WINDOW, KV_HEADS, KEY_TILE,
        )  # fmt: skip
    weighted, total, _ = state
    averages = weighted * (value_scale / total[:, None])
    tl.store(out + (rows * HEADS + head) * HEAD_DIM + dims, averages, inside)


@triton.jit
def _decode(
    qkv,
    kv,
    parts,
    block_tables,
    partials,
    log_sums,
    out,
    scale,
    value_scale,
    WINDOW: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    PART_FIELDS: tl.constexpr,
    PART_ROWS: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
):
    """A program reads one KV head of one part of a context, for all the queries that share it."""
    HEADS: tl.constexpr = KV_HEADS * GROUP
    number, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    part = parts + number * PART_FIELDS
    first_row, length, table = tl.load(part).to(tl.int64), tl.load(part + 1), tl.load(part + 2)
    index, count, row_count = tl.load(part + 3), tl.load(part + 4), tl.load(part + 5)
    if count == 0:
        return
    first_tile = tl.maximum(length - row_count + 1 - WINDOW, 0) // KEY_TILE if WINDOW else 0
    key_tiles = tl.cdiv(length, KEY_TILE) - first_tile
    start = (first_tile + key_tiles * index // count) * KEY_TILE
    end = tl.minimum((first_tile + key_tiles * (index + 1) // count) * KEY_TILE, length)

    lanes, dims = tl.arange(0, QUERY_TILE), tl.arange(0, DIM_TILE)[None, :]
    offsets, heads = lanes // GROUP, kv_head * GROUP + lanes % GROUP
    rows, is_real = (first_row + offsets)[:, None], offsets < row_count
    inside = is_real[:, None] & (dims < HEAD_DIM)
    query_at = qkv + (rows * (HEADS + 2 * KV_HEADS) + heads[:, None]) * HEAD_DIM + dims
    queries = tl.load(query_at, inside, 0.0)
    positions = length - row_count + offsets
    keys = kv + kv_head * BLOCK_TOKENS * HEAD_DIM
    weighted, total, peak = scan(
        empty_state(QUERY_TILE, DIM_TILE), queries, positions, keys, block_tables + table, start,
        end, scale, True, WINDOW, BLOCK_STRIDE, BLOCK_TOKENS, KV_HEADS, HEAD_DIM, KEY_TILE,
    )  # fmt: skip
    averages = weighted * (value_scale / total[:, None])
    if count == 1:
        tl.store(out + (rows * HEADS + heads[:, None]) * HEAD_DIM + dims, averages, inside)
    else:
        at = (number * PART_ROWS + offsets) * HEADS + heads
        tl.store(partials + at[:, None] * DIM_TILE + dims, averages, is_real[:, None])
        tl.store(log_sums + at, peak + tl.log2(total), is_real)


@triton.jit
def _merge(
    parts,
    partials,
    log_sums,
    out,
    PART_FIELDS: tl.constexpr,
    PART_ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    PART_TILE: tl.constexpr,
):
    """The program of a context's first part averages all its parts, by their softmax sums."""
    number, head = tl.program_id(0), tl.program_id(1)
    part = parts + number * PART_FIELDS
    first_row, index, count = tl.load(part).to(tl.int64), tl.load(part + 3), tl.load(part + 4)
    if (index != 0) | (count < 2):
        return
    dims = tl.arange(0, DIM_TILE)
    # Not an axis of the grid: most programs have nothing to do, and each still costs a launch.
    for offset in range(tl.load(part + 5)):
        weighted = tl.zeros([DIM_TILE], tl.float32)
        total, peak = tl.zeros([], tl.float32), tl.full([], NO_SCORE, tl.float32)
        for first in range(0, count, PART_TILE):
            indices = first + tl.arange(0, PART_TILE)
            at, inside = ((number + indices) * PART_ROWS + offset) * HEADS + head, indices < count
            logs = tl.load(log_sums + at, inside, float("-inf"))
            outputs = tl.load(partials + at[:, None] * DIM_TILE + dims, inside[:, None], 0.0)
            new_peak = tl.maximum(peak, tl.max(logs))
            weights, decay = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
            weighted = weighted * decay + tl.sum(outputs * weights[:, None], 0)
            total, peak = total * decay + tl.sum(weights), new_peak
        out_at = out + ((first_row + offset) * HEADS + head) * HEAD_DIM + dims
        tl.store(out_at, weighted / total, dims < HEAD_DIM)
