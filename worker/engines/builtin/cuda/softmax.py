# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Attention's inner loops: an online softmax over tiles of keys and values."""

import triton
import triton.language as tl

# Stands for minus infinity in a running maximum, where a true one would give inf - inf.
NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def empty_state(QUERY_TILE: tl.constexpr, DIM_TILE: tl.constexpr):
    """For each query: its weighted values, its weights' total, and its peak score in base 2.

    The first real score decays the total to 0. Until then it is 1, so an empty part can divide.
    """
    weighted = tl.zeros([QUERY_TILE, DIM_TILE], tl.float32)
    total = tl.full([QUERY_TILE], 1.0, tl.float32)
    return weighted, total, tl.full([QUERY_TILE], NO_SCORE, tl.float32)


@triton.jit
def scan(
    state,
    queries,
    query_positions,
    keys,
    table,
    start,
    end,
    scale,
    MASKED: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    KEY_TILE: tl.constexpr,
):
    """Fold positions `start`, which begins a tile, to `end` into `state`.

    Nothing past `end` is read: it may be NaN.
    """
    dims = tl.arange(0, queries.shape[1])[None, :]
    for first in range(start, end, KEY_TILE):
        positions = first + tl.arange(0, KEY_TILE)
        readable = dims < HEAD_DIM
        if MASKED:
            readable = readable & (tl.arange(0, KEY_TILE) < end - first)[:, None]
        if KEY_TILE <= BLOCK_TOKENS:
            # One look-up for the tile, and constant offsets in it: far fewer instructions.
            block = tl.load(table + first // BLOCK_TOKENS).to(tl.int64)
            at = keys + (block * BLOCK_STRIDE + first % BLOCK_TOKENS * HEAD_DIM)
            at += tl.arange(0, KEY_TILE)[:, None] * HEAD_DIM + dims
        else:
            if MASKED:
                blocks = tl.load(table + positions // BLOCK_TOKENS, positions < end, 0)
            else:
                blocks = tl.load(table + positions // BLOCK_TOKENS)
            slots = blocks.to(tl.int64) * BLOCK_STRIDE + positions % BLOCK_TOKENS * HEAD_DIM
            at = keys + slots[:, None] + dims
        key_tile = tl.load(at, readable, 0.0).to(queries.dtype)
        value_tile = tl.load(at + KV_HEADS * BLOCK_TOKENS * HEAD_DIM, readable, 0.0)
        state = _fold(
            state, queries, query_positions, key_tile, value_tile.to(queries.dtype), positions,
            scale, MASKED, WINDOW,
        )  # fmt: skip
    return state


@triton.jit
def scan_rows(
    state,
    queries,
    query_positions,
    rows,
    row_of_0,
    key_column,
    start,
    end,
    scale,
    MASKED: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_TILE: tl.constexpr,
):
    """As `scan`, over a step's own rows. It reads whole tiles, so no value there may be NaN."""
    for first in tl.range(start, end, KEY_TILE, num_stages=2):
        key_tile = rows.load([row_of_0 + first, key_column])
        value_tile = rows.load([row_of_0 + first, key_column + KV_HEADS * queries.shape[1]])
        state = _fold(
            state, queries, query_positions, key_tile, value_tile, first + tl.arange(0, KEY_TILE),
            scale, MASKED, WINDOW,
        )  # fmt: skip
    return state


@triton.jit
def _fold(
    state,
    queries,
    query_positions,
    keys,
    values,
    positions,
    scale,
    MASKED: tl.constexpr,
    WINDOW: tl.constexpr,
):
    weighted, total, peak = state
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
    if MASKED:
        distance = query_positions[:, None] - positions[None, :]
        visible = distance >= 0
        if WINDOW:
            visible = visible & (distance < WINDOW)
        scores = tl.where(visible, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
    total = total * decay + tl.sum(weights, 1)
    weighted = tl.dot(
        weights.to(queries.dtype), values, weighted * decay[:, None], input_precision="ieee"
    )
    return weighted, total, new_peak
