# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Attention over paged KV.

Every size that a kernel takes is a constant of the model, and all that changes between steps is in
the step's records. Each kernel is therefore compiled once, and can be replayed in a CUDA graph.
"""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from worker.engines.builtin.cuda import dependent_launch
from worker.engines.builtin.cuda.dependent_launch import (
    start_next_kernel,
    wait_for_inputs,
    wait_if_first,
)
from worker.engines.builtin.cuda.packer import Packer
from worker.engines.builtin.cuda.partials import Partials, merge, store_partial
from worker.engines.builtin.cuda.softmax import empty_state, scan, scan_rows
from worker.engines.builtin.cuda.step import (
    MERGE_FIELDS,
    PART_FIELDS,
    PREFIX_PART_FIELDS,
    TILE_FIELDS,
    Step,
)
from worker.engines.builtin.cuda.tiling import LEAST_TILE, Tiling, decode_queries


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
        "BLOCK_STRIDE": kv.stride(0),
        "BLOCK_TOKENS": block_tokens,
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "HEAD_DIM": head_dim,
        "DIM_TILE": dim_tile,
        "launch_pdl": dependent_launch.ENABLED,
    }
    partials = Partials.empty(qkv, step.slots, heads, dim_tile)
    if len(step.prefix_parts):
        _shared_prefix[(round(packer.target_prefix_parts * kv_heads),)](
            *(qkv, kv, step.prefix_parts, step.merges, step.block_tables, *partials, scales[0]),
            **shape,
            PART_FIELDS=PREFIX_PART_FIELDS,
            MERGE_FIELDS=MERGE_FIELDS,
            QUERY_TILE=max(tiling.prefix_queries, decode_queries(group)),
            KEY_TILE=tiling.prefix_keys,
            num_warps=tiling.prefix_warps,
            num_stages=tiling.prefix_stages,
        )
    if tiles := step.tiles.shape[0]:
        own_rows = None
        if tiling.prefill_reads_own_rows and head_dim == dim_tile:
            own_rows = TensorDescriptor.from_tensor(qkv, [tiling.prefill_keys, head_dim])
        _prefill[(tiles * heads,)](
            *(qkv, own_rows, kv, step.tiles, step.block_tables, *partials, out, *scales),
            **shape,
            WINDOW=window or 0,
            TILE_FIELDS=TILE_FIELDS,
            QUERY_TILE=tiling.prefill_rows,
            KEY_TILE=tiling.prefill_keys,
            maxnreg=tiling.prefill_registers,
            num_warps=tiling.prefill_warps,
            num_stages=tiling.prefill_stages,
        )
    if parts := step.parts.shape[0]:
        _decode[(parts * kv_heads,)](
            *(qkv, kv, step.parts, step.block_tables, *partials, out, *scales),
            **shape,
            WINDOW=window or 0,
            PART_FIELDS=PART_FIELDS,
            QUERY_TILE=decode_queries(group),
            KEY_TILE=tiling.decode_keys,
            num_warps=tiling.decode_warps,
            num_stages=tiling.decode_stages,
        )
    if len(step.merges):
        merge(step, partials, scales[1], out)


@triton.jit
def _shared_prefix(
    qkv,
    kv,
    parts,
    merges,
    block_tables,
    averages,
    log_sums,
    scale,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    PART_FIELDS: tl.constexpr,
    MERGE_FIELDS: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
):
    """A program reads one KV head of one part of a prefix, for the queries of many sequences.

    It then takes another, so the grid does not depend on how many parts a step has.
    """
    HEADS: tl.constexpr = KV_HEADS * GROUP
    start_next_kernel()
    part_count = tl.load(parts + 7)
    wait_for_inputs()
    lanes, dims = tl.arange(0, QUERY_TILE), tl.arange(0, DIM_TILE)[None, :]
    for work in range(tl.program_id(0), part_count * KV_HEADS, tl.num_programs(0)):
        part, kv_head = parts + work // KV_HEADS * PART_FIELDS, work % KV_HEADS
        table, start, end = block_tables + tl.load(part + 2), tl.load(part + 3), tl.load(part + 4)
        offsets, heads = lanes // GROUP, kv_head * GROUP + lanes % GROUP
        members, is_real = (
            merges + (tl.load(part) + offsets) * MERGE_FIELDS,
            offsets < tl.load(part + 1),
        )
        rows = tl.load(members, is_real, 0).to(tl.int64)
        query_at = qkv + (rows * (HEADS + 2 * KV_HEADS) + heads)[:, None] * HEAD_DIM + dims
        queries = tl.load(query_at, is_real[:, None] & (dims < HEAD_DIM), 0.0)
        keys = kv + kv_head * BLOCK_TOKENS * HEAD_DIM
        # Every query comes after the whole prefix, so there is no mask.
        state = scan(
            empty_state(QUERY_TILE, DIM_TILE), queries, None, keys, table, start, end,
            scale, False, 0, BLOCK_STRIDE, BLOCK_TOKENS, KV_HEADS, HEAD_DIM, KEY_TILE,
        )  # fmt: skip
        slots = tl.load(members + 1, is_real) + tl.load(part + 5) * tl.load(members + 3, is_real)
        store_partial(state, averages, log_sums, slots * HEADS + heads, is_real)


@triton.jit
def _prefill(
    qkv,
    own_rows,
    kv,
    tiles,
    block_tables,
    averages,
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
    TILE_FIELDS: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
):
    """A program takes one head of one tile of a chunk's rows.

    With `own_rows`, which is `qkv` in tiles, `kv` is read only for tiles that begin before the
    chunk does.
    """
    HEADS: tl.constexpr = KV_HEADS * GROUP
    start_next_kernel()
    tile, head = tiles + tl.program_id(0) // HEADS * TILE_FIELDS, tl.program_id(0) % HEADS
    first_row, row_count, first_position = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    table, shared_tokens = block_tables + tl.load(tile + 3), tl.load(tile + 5)
    if row_count == 0:
        wait_if_first()
        return
    wait_for_inputs()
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
            state, queries, positions, keys, table, shared_tokens,
            tl.minimum(masked_from, own_from),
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
    if shared_tokens == 0:
        weighted, total, _ = state
        result = weighted * (value_scale / total[:, None])
        tl.store(out + (rows * HEADS + head) * HEAD_DIM + dims, result, inside)
    else:
        slots = tl.load(tile + 6) + offsets
        store_partial(state, averages, log_sums, slots * HEADS + head, offsets < row_count)


@triton.jit
def _decode(
    qkv,
    kv,
    parts,
    block_tables,
    averages,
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
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
):
    """A program reads one KV head of one part of a context, for all the queries that share it."""
    HEADS: tl.constexpr = KV_HEADS * GROUP
    start_next_kernel()
    part, kv_head = parts + tl.program_id(0) // KV_HEADS * PART_FIELDS, tl.program_id(0) % KV_HEADS
    first_row, length, table = tl.load(part).to(tl.int64), tl.load(part + 1), tl.load(part + 2)
    index, count, row_count = tl.load(part + 3), tl.load(part + 4), tl.load(part + 5)
    shared_tokens, first_slot = tl.load(part + 6), tl.load(part + 7)
    if count == 0:
        wait_if_first()
        return
    first_seen = tl.maximum(length - row_count + 1 - WINDOW, 0) if WINDOW else shared_tokens
    first_tile = first_seen // KEY_TILE
    key_tiles = tl.cdiv(length, KEY_TILE) - first_tile
    start = (first_tile + key_tiles * index // count) * KEY_TILE
    end = tl.minimum((first_tile + key_tiles * (index + 1) // count) * KEY_TILE, length)

    lanes, dims = tl.arange(0, QUERY_TILE), tl.arange(0, DIM_TILE)[None, :]
    offsets, heads = lanes // GROUP, kv_head * GROUP + lanes % GROUP
    rows, is_real = (first_row + offsets)[:, None], offsets < row_count
    inside = is_real[:, None] & (dims < HEAD_DIM)
    query_at = qkv + (rows * (HEADS + 2 * KV_HEADS) + heads[:, None]) * HEAD_DIM + dims
    wait_for_inputs()
    queries = tl.load(query_at, inside, 0.0)
    positions = length - row_count + offsets
    keys = kv + kv_head * BLOCK_TOKENS * HEAD_DIM
    state = scan(
        empty_state(QUERY_TILE, DIM_TILE), queries, positions, keys, block_tables + table, start,
        end, scale, True, WINDOW, BLOCK_STRIDE, BLOCK_TOKENS, KV_HEADS, HEAD_DIM, KEY_TILE,
    )  # fmt: skip
    if first_slot < 0:
        weighted, total, _ = state
        result = weighted * (value_scale / total[:, None])
        tl.store(out + (rows * HEADS + heads[:, None]) * HEAD_DIM + dims, result, inside)
    else:
        store_partial(state, averages, log_sums, (first_slot + offsets) * HEADS + heads, is_real)
