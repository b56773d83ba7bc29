"""Applies penalties and grammar masks to a step's logits.

This module defines the result in plain PyTorch; `cuda/shaping.py` computes it in one pass.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from worker.engines.builtin.sampling import LIMIT

# What is done to one row of logits. `seat` is its row of the counts and `mask` its row of the
# masks, and each is -1 if it has none. `token` is to be counted first: it may be a
# `pending_token`, and it is NO_TOKEN if the counts are complete.
SHAPE = np.dtype(
    [
        ("seat", "<i4"),
        ("token", "<i4"),
        ("mask", "<i4"),
        ("repetition", "<f4"),
        ("presence", "<f4"),
        ("frequency", "<f4"),
    ]
)
NO_TOKEN = 2**31 - 1


@dataclass(frozen=True)
class Shaping:
    # A `SHAPE` for each row of logits.
    rows: NDArray[np.void]
    # Twice a token's count in the reply, plus one if it is in the prompt.
    counts: Tensor
    # Bit `t % 32` of word `t // 32` is set if token `t` is allowed.
    masks: Tensor
    # The previous step's tokens, which is where a `pending_token` is found.
    drawn: Tensor


def unshaped(rows: int) -> NDArray[np.void]:
    return np.full(rows, np.array((-1, NO_TOKEN, -1, 1, 0, 0), SHAPE))


def finite_copy(logits: Tensor) -> Tensor:
    """In float32, because bfloat16 would round a small penalty away. It is finite, so that any
    token beats a masked one."""
    return logits.to(torch.float32, copy=True).nan_to_num_(-LIMIT, LIMIT, -LIMIT)


def shape(logits: Tensor, shaping: Shaping) -> Tensor:
    """A shaped copy of host `logits`. It also adds each row's `token` to the counts."""
    shaped = finite_copy(logits)
    for scores, (seat, token, mask, *penalty) in zip(shaped, shaping.rows.tolist(), strict=True):
        if seat >= 0:
            if token != NO_TOKEN:
                shaping.counts[seat, int(shaping.drawn[~token]) if token < 0 else token] += 2
            _penalize(scores, shaping.counts[seat], *penalty)
        if mask >= 0:
            packed = shaping.masks[mask].numpy().view(np.uint8)
            allowed = np.unpackbits(packed, count=len(scores), bitorder="little")
            scores.masked_fill_(torch.from_numpy(allowed == 0), -math.inf)
    return shaped


def _penalize(
    scores: Tensor, counts: Tensor, repetition: float, presence: float, frequency: float
) -> None:
    seen = counts.nonzero()[:, 0]
    values, counts = scores[seen], counts[seen]
    values = torch.where(values < 0, values * repetition, values / repetition)
    values = values - (counts >> 1) * frequency - (counts > 1) * presence
    # Minus infinity is kept for tokens that must not be drawn.
    scores[seen] = values.nan_to_num_(nan=-LIMIT)
