# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The log probabilities that `options/logprobs.py` defines, with a program for each row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker.engines.builtin.cuda.ranking import column_bests, column_shape, take_best, token_of
from worker.engines.builtin.options.logprobs import IMPOSSIBLE, SCORE
from worker.engines.builtin.options.rows import MAX_TOP_LOGPROBS

_SCORE_WORDS = tl.constexpr(SCORE.itemsize // 4)
_MAX_TOP = tl.constexpr(MAX_TOP_LOGPROBS)
_IMPOSSIBLE = tl.constexpr(IMPOSSIBLE)


def score(logits: Tensor, tokens: Tensor, wanted: Tensor) -> Tensor:
    """A `SCORE` for each row of `wanted`. Of equally likely tokens, the lowest id is first."""
    vocab_size = logits.shape[1]
    scores = logits.new_empty(len(wanted), _SCORE_WORDS.value, dtype=torch.int32)
    width, depth = column_shape(vocab_size)
    warps = min(16, max(1, width // 256))
    _score[(len(wanted),)](
        logits, tokens, wanted, scores, vocab_size, width, depth, num_warps=warps
    )
    return scores


@triton.jit
def _score(
    logits, tokens, wanted, scores, VOCAB: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr
):
    index = tl.program_id(0)
    row, count = tl.load(wanted + 2 * index), tl.load(wanted + 2 * index + 1)
    logits += row.to(tl.int64) * VOCAB
    scores += index * _SCORE_WORDS

    bests = column_bests(logits, VOCAB, WIDTH)
    peak = tl.load(logits + token_of(tl.max(bests))).to(tl.float32)
    totals = tl.zeros([WIDTH], tl.float32)
    for first in tl.range(0, VOCAB, WIDTH, loop_unroll_factor=4):
        some = first + tl.arange(0, WIDTH)
        totals += tl.exp(tl.load(logits + some, some < VOCAB, float("-inf")).to(tl.float32) - peak)
    log_total = tl.log(tl.sum(totals))

    tl.store(scores, _logprob_bits(logits, tl.load(tokens + row), peak, log_total))
    for place in range(count):
        token, bests = take_best(logits, bests, VOCAB, WIDTH, DEPTH)
        tl.store(scores + 1 + place, _logprob_bits(logits, token, peak, log_total))
        tl.store(scores + 1 + _MAX_TOP + place, token)


@triton.jit
def _logprob_bits(logits, token, peak, log_total):
    logprob = tl.load(logits + token).to(tl.float32) - peak - log_total
    # NaN fails the comparison too.
    return tl.where(logprob > _IMPOSSIBLE, logprob, _IMPOSSIBLE).to(tl.int32, bitcast=True)
