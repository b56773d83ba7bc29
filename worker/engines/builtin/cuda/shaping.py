# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The penalties and grammar masks that `options/shaping.py` defines, as one kernel."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from worker.engines.builtin.options.shaping import SHAPE, Shaping
from worker.engines.builtin.sampling import LIMIT
from worker.engines.builtin.upload import upload

_SHAPE_WORDS = tl.constexpr(SHAPE.itemsize // 4)
_LIMIT = tl.constexpr(LIMIT)
_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)
_TILE = 2048


def shape(logits: Tensor, shaping: Shaping) -> Tensor:
    """A shaped float32 copy of `logits`. It also adds each row's `token` to the counts."""
    rows, vocab_size = logits.shape
    shapes = upload(torch.from_numpy(shaping.rows.view(np.int32)), logits.device)
    shaped = torch.empty_like(logits, dtype=torch.float32)
    masks = shaping.masks
    _shape[(triton.cdiv(vocab_size, _TILE), rows)](
        logits,
        shaped,
        shapes,
        shaping.counts,
        shaping.drawn,
        masks,
        masks.stride(0),
        vocab_size,
        _TILE,
    )
    return shaped


@triton.jit(do_not_specialize=["mask_words"])
def _shape(
    logits,
    shaped,
    shapes,
    counts,
    drawn,
    masks,
    mask_words,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
):
    row = tl.program_id(1).to(tl.int64)
    tokens = tl.program_id(0) * TILE + tl.arange(0, TILE)
    is_real = tokens < VOCAB
    shape = shapes + row * _SHAPE_WORDS
    seat, mask = tl.load(shape), tl.load(shape + 2)
    scores = _finite(tl.load(logits + row * VOCAB + tokens, is_real, 0).to(tl.float32), _LIMIT)
    if seat >= 0:
        token = tl.load(shape + 1)
        if token < 0:
            token = tl.load(drawn + (-1 - token))
        cells = counts + seat.to(tl.int64) * VOCAB + tokens
        is_new = is_real & (tokens == token)
        tallies = tl.load(cells, is_real, 0) + tl.where(is_new, 2, 0)
        # The compiler may have several threads load one cell, and none may see the new count.
        tl.debug_barrier()
        tl.store(cells, tallies, is_new)
        scores = _penalize(scores, tallies, shape)
    if mask >= 0:
        words = tl.load(masks + mask * mask_words + tokens // 32, is_real, 0)
        scores = tl.where((words >> (tokens % 32)) & 1 != 0, scores, float("-inf"))
    tl.store(shaped + row * VOCAB + tokens, scores, is_real)


@triton.jit
def _penalize(scores, tallies, shape):
    repetition = tl.load(shape + 3).to(tl.float32, bitcast=True)
    presence = tl.load(shape + 4).to(tl.float32, bitcast=True)
    frequency = tl.load(shape + 5).to(tl.float32, bitcast=True)
    scaled = tl.where(scores < 0, scores * repetition, scores / repetition)
    scores = tl.where(tallies > 0, scaled, scores) - (tallies >> 1).to(tl.float32) * frequency
    return _finite(scores - tl.where(tallies > 1, presence, 0.0), _LARGEST)


@triton.jit
def _finite(values, INFINITY: tl.constexpr):
    """As `nan_to_num`, with `INFINITY` in the place of infinity."""
    values = tl.where(values == float("inf"), INFINITY, values)
    values = tl.where(values == float("-inf"), -INFINITY, values)
    return tl.where(values == values, values, -_LIMIT)
