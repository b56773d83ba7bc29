# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Kernel parts that read a row of logits, and list its highest ones without a sort.

The row is read as columns of tokens that are `WIDTH` apart, and each column's best is kept in
registers. Taking the best of all then needs only its own column to be read again.
"""

import triton
import triton.language as tl

from worker.engines.builtin.sampling import LIMIT

_LIMIT = tl.constexpr(LIMIT)
_LAST_TOKEN = tl.constexpr(2**31 - 1)
_MOST_COLUMNS = 4096


def column_shape(vocab_size: int) -> tuple[int, int]:
    """`WIDTH` and `DEPTH`: how many columns a row has, and how many tokens a column has at most."""
    padded = triton.next_power_of_2(vocab_size)
    width = min(_MOST_COLUMNS, padded)
    return width, padded // width


@triton.jit
def load_logits(logits, tokens, VOCAB: tl.constexpr):
    values = tl.load(logits + tokens, tokens < VOCAB, float("-inf")).to(tl.float32)
    return tl.where(values == values, tl.minimum(values, _LIMIT), -_LIMIT)


@triton.jit
def rank(values):
    """Unsigned integers in the order of the floats."""
    bits = values.to(tl.uint32, bitcast=True)
    return tl.where(values < 0, bits ^ 0xFFFFFFFF, bits | 0x80000000)


@triton.jit
def column_bests(logits, VOCAB: tl.constexpr, WIDTH: tl.constexpr):
    """The key of each column's highest logit."""
    bests = tl.zeros([WIDTH], tl.int64)
    for first in tl.range(0, VOCAB, WIDTH, loop_unroll_factor=4):
        bests = tl.maximum(bests, _keys(logits, first + tl.arange(0, WIDTH), VOCAB))
    return bests


@triton.jit
def take_best(logits, bests, VOCAB: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr):
    """The token with the highest logit that is left, and the columns' bests without it."""
    best = tl.max(bests)
    token = token_of(best)
    column = _keys(logits, token % WIDTH + tl.arange(0, DEPTH) * WIDTH, VOCAB)
    return token, tl.where(bests == best, tl.max(tl.where(column < best, column, 0)), bests)


@triton.jit
def token_of(key):
    return ((key & _LAST_TOKEN) ^ _LAST_TOKEN).to(tl.int32)


@triton.jit
def _keys(logits, tokens, VOCAB: tl.constexpr):
    """Positive integers in the order of the logits. Of equal logits, the earliest is highest."""
    ranks = rank(load_logits(logits, tokens, VOCAB))
    return (ranks.to(tl.int64) << 31) | (tokens ^ _LAST_TOKEN).to(tl.int64)
