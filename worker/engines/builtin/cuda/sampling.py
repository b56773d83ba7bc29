# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The draw that `builtin/sampling.py` defines, as one kernel with a program for each row.

Top-k and top-p need no sort, as each is a cut-off. A small top-k lists the highest logits. Top-p
draws first and checks afterwards: the best token of all is also the best of the nucleus if it is in
it, and otherwise the nucleus lies above it. What is left is found by bisecting on the logits' bits.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from worker.engines.builtin.cuda.ranking import (
    column_bests,
    column_shape,
    load_logits,
    rank,
    take_best,
)
from worker.engines.builtin.hashing import MULTIPLIERS
from worker.engines.builtin.sampling import DRAW, UNIT_SCALE, Draws
from worker.engines.builtin.upload import upload

_DRAW_WORDS = tl.constexpr(DRAW.itemsize // 4)
_UNIT_SCALE = tl.constexpr(UNIT_SCALE)
_FIRST_MULTIPLIER = tl.constexpr(MULTIPLIERS[0])
_SECOND_MULTIPLIER = tl.constexpr(MULTIPLIERS[1])
# How many of a float32's leading bits tell two values of each type apart.
_RANK_BITS = {torch.float32: 32, torch.float16: 19, torch.bfloat16: 16}
_LARGEST_TILE = 16_384
# Beyond these, bisection is quicker. It also bounds the time of a row, whatever its logits are.
_MOST_LISTED = tl.constexpr(128)
_MOST_REDRAWS = tl.constexpr(6)
# A smaller nucleus takes many redraws, while 16-bit logits take few steps to bisect.
_SMALL_TOP_P = tl.constexpr(0.7)


def sample(logits: Tensor, draws: Draws) -> Tensor:
    """A token for each row of `logits`, which may be overwritten."""
    rows, vocab_size = logits.shape
    if len(draws.banned):
        banned = upload(torch.from_numpy(draws.banned), logits.device)
        logits.view(-1).index_fill_(0, banned, -math.inf)
    words = upload(torch.from_numpy(draws.rows.view(np.int32)), logits.device)
    tokens = logits.new_empty(rows, dtype=torch.int32)
    tile = min(_LARGEST_TILE, triton.next_power_of_2(vocab_size))
    warps = min(16, max(1, tile // 256))
    sizes = (vocab_size, _RANK_BITS[logits.dtype], tile, *column_shape(vocab_size))
    # A program has a multiprocessor to itself. Unless told so, the compiler spills to fit two.
    _sample[(rows,)](logits, words, tokens, *sizes, num_warps=warps, maxnreg=128)
    return tokens


@triton.jit
def _sample(
    logits,
    draws,
    tokens,
    VOCAB: tl.constexpr,
    RANK_BITS: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
):
    row = tl.program_id(0)
    logits += row.to(tl.int64) * VOCAB
    draw = draws + row * _DRAW_WORDS
    low_key, high_key = tl.load(draw).to(tl.uint32), tl.load(draw + 1).to(tl.uint32)
    sharpness = tl.load(draw + 2).to(tl.float32, bitcast=True)
    top_p = tl.load(draw + 3).to(tl.float32, bitcast=True)
    top_k = tl.load(draw + 4)

    peak, token = tl.full([], float("-inf"), tl.float32), 0
    for first in range(0, VOCAB, TILE):
        values = load_logits(logits, first + tl.arange(0, TILE), VOCAB)
        peak, token = _keep_best(peak, token, values, first)

    if sharpness > 0:
        cut = tl.zeros([], tl.uint32)
        if top_k > _MOST_LISTED:
            cut = _bisect(logits, top_k, peak, None, VOCAB, RANK_BITS, TILE)
        elif top_k > 0:
            bests, last = column_bests(logits, VOCAB, WIDTH), token
            for _ in range(top_k):
                last, bests = take_best(logits, bests, VOCAB, WIDTH, DEPTH)
            cut = rank(load_logits(logits, last, VOCAB))
        mass = tl.zeros([], tl.float32)
        if top_p < 1:
            # Scaled by the mass that top-k left, the target is reached at or above its cut.
            mass = top_p * _weigh(logits, cut, peak, sharpness, VOCAB, TILE)
        if RANK_BITS < 32 and top_p < _SMALL_TOP_P and top_k == 0:
            cut, top_p = _bisect(logits, mass, peak, sharpness, VOCAB, RANK_BITS, TILE), 1.0
        token = _draw(logits, cut, peak, token, sharpness, low_key, high_key, VOCAB, TILE)
        if top_p < 1:
            cut, redraws = rank(load_logits(logits, token, VOCAB)) + 1, 0
            while _weigh(logits, cut, peak, sharpness, VOCAB, TILE) >= mass:
                if redraws == _MOST_REDRAWS:
                    cut = _bisect(logits, mass, peak, sharpness, VOCAB, RANK_BITS, TILE)
                token = _draw(logits, cut, peak, token, sharpness, low_key, high_key, VOCAB, TILE)
                cut, redraws = rank(load_logits(logits, token, VOCAB)) + 1, redraws + 1
    tl.store(tokens + row, token)


@triton.jit
def _draw(
    logits, cut, peak, token, sharpness, low_key, high_key, VOCAB: tl.constexpr, TILE: tl.constexpr
):
    """The winner among the logits ranked `cut` or higher, or `token` if none of them can win."""
    best = tl.full([], float("-inf"), tl.float32)
    for first in range(0, VOCAB, TILE):
        tokens = first + tl.arange(0, TILE)
        values = load_logits(logits, tokens, VOCAB)
        scores = (values - peak) * sharpness + gumbel_noise(tokens, low_key, high_key)
        scores = tl.where(rank(values) >= cut, scores, float("-inf"))
        best, token = _keep_best(best, token, scores, first)
    return token


@triton.jit
def gumbel_noise(tokens, low_key, high_key):
    bits = _mix(_mix(tokens.to(tl.uint32) ^ low_key) + high_key)
    u = ((bits & 0x7FFFFFFF).to(tl.float32) + 0.5) * _UNIT_SCALE
    # -log1p(-u), which Triton lacks: its series wherever 1 - u would lose u's digits.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(1 - u)))


@triton.jit
def _mix(bits):
    bits = (bits ^ (bits >> 16)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 13)) * _SECOND_MULTIPLIER
    return bits ^ (bits >> 16)


@triton.jit
def _keep_best(best, token, scores, first):
    """The earliest of the highest scores so far. Minus infinity and NaN never win."""
    score, index = tl.max(scores, 0, return_indices=True)
    return tl.where(score > best, score, best), tl.where(score > best, first + index, token)


@triton.jit
def _weigh(logits, cut, peak, sharpness, VOCAB: tl.constexpr, TILE: tl.constexpr):
    """The softmax mass of the logits ranked `cut` or higher; without `sharpness`, their number."""
    totals = tl.zeros([TILE], tl.float32)
    for first in range(0, VOCAB, TILE):
        values = load_logits(logits, first + tl.arange(0, TILE), VOCAB)
        weights = 1.0 if sharpness is None else tl.exp((values - peak) * sharpness)
        totals += tl.where(rank(values) >= cut, weights, 0.0)
    return tl.sum(totals)


@triton.jit
def _bisect(
    logits,
    target,
    peak,
    sharpness,
    VOCAB: tl.constexpr,
    RANK_BITS: tl.constexpr,
    TILE: tl.constexpr,
):
    """The highest cut that keeps a weight of `target`."""
    cut, bit = tl.zeros([], tl.uint32), tl.full([], 0x80000000, tl.uint32)
    for _ in range(RANK_BITS):
        enough = _weigh(logits, cut | bit, peak, sharpness, VOCAB, TILE) >= target
        cut, bit = tl.where(enough, cut | bit, cut), bit >> 1
    return cut
