"""Drawing tokens by Gumbel-max, with noise that depends on (seed, position, token) alone.

No generator has state, so a draw is the same on any worker, in any batch and after any restart.
This module defines the draw in plain PyTorch; `cuda/sampling.py` computes the same one.
"""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from protocol.worker_pb2 import Sampling
from worker.engines.builtin.hashing import random_bits
from worker.engines.paged.runner import Chunk

# One draw. `sharpness` is 1 / temperature. It and `top_k` are off at 0, and `top_p` at 1.
DRAW = np.dtype([("key", "<u8"), ("sharpness", "<f4"), ("top_p", "<f4"), ("top_k", "<i8")])
# Bounds logits and sharpness, so that no score is NaN. A NaN logit counts as -LIMIT.
LIMIT = 1e30
# Just under 2**-31, so that 31 random bits never round to 1.
UNIT_SCALE = 2.0**-31 * (1 - 2.0**-23)


@dataclass(frozen=True)
class Draws:
    """A step's draws: a `DRAW` for each row of logits, and banned indices into the flat logits."""

    rows: NDArray[np.void]
    banned: NDArray[np.int64]

    @classmethod
    def of(cls, chunks: Sequence[Chunk], vocab_size: int) -> Self:
        rows: list[tuple[int, float, float, int]] = []
        banned: list[int] = []
        for chunk in chunks:
            if (sampling := chunk.sampling) is None:
                continue
            if chunk.banned_tokens:
                offset = len(rows) * vocab_size
                banned += [offset + t for t in chunk.banned_tokens if 0 <= t < vocab_size]
            if is_greedy(sampling):
                rows.append((0, 0, 1, 0))
                continue
            top_p, top_k = sampling.top_p, sampling.top_k
            position = chunk.start + len(chunk.tokens)
            rows.append(
                (
                    xxhash.xxh64_intdigest(struct.pack("<2Q", sampling.seed, position)),
                    sharpness_of(sampling),
                    max(top_p, 1 / LIMIT) if 0 < top_p < 1 else 1,
                    top_k if top_k < vocab_size else 0,
                )
            )
        return cls(np.array(rows, dtype=DRAW), np.array(banned, dtype=np.int64))


def is_greedy(sampling: Sampling) -> bool:
    return not sampling.temperature > 0 or sampling.top_k == 1


def sharpness_of(sampling: Sampling) -> float:
    return min(max(1 / sampling.temperature, 1 / LIMIT), LIMIT)


def sample(logits: Tensor, draws: Draws) -> Tensor:
    """A token for each row of host `logits`, which may be overwritten."""
    logits = logits.float().nan_to_num_(nan=-LIMIT, neginf=-math.inf).clamp_(max=LIMIT)
    logits.view(-1)[torch.from_numpy(draws.banned)] = -math.inf
    tokens = logits.argmax(dim=1)
    for row, (key, sharpness, top_p, top_k) in enumerate(draws.rows.tolist()):
        if sharpness:
            scores = (logits[row] - logits[row].max()) * sharpness
            dropped = logits[row] < _least_kept(logits[row], sharpness, top_p, top_k)
            scores += gumbel_noise(key, len(scores))
            tokens[row] = scores.masked_fill_(dropped, -math.inf).argmax()
    return tokens


def gumbel_noise(key: int, vocab_size: int) -> Tensor:
    tokens = torch.arange(vocab_size, dtype=torch.int32)
    bits = random_bits(tokens, *struct.unpack("<2i", struct.pack("<Q", key)))
    uniform = ((bits & 0x7FFFFFFF).float() + 0.5) * UNIT_SCALE
    # The winning noise comes from uniforms near 0, where floats are dense enough for rare tokens.
    return -(-(-uniform).log1p()).log()


def _least_kept(logits: Tensor, sharpness: float, top_p: float, top_k: int) -> float:
    """The lowest logit that top-k, then top-p, lets through. Equal logits are all kept or all
    cut."""
    if not top_k and top_p == 1:
        return -math.inf
    # numpy sorts values without their indices, many times faster than torch.
    ranked = torch.from_numpy(np.sort(logits.numpy())).flip(0)
    if top_k:
        ranked = ranked[ranked >= ranked[top_k - 1]]
    if top_p == 1:
        return float(ranked[-1])
    mass = ((ranked - ranked[0]) * sharpness).exp().cumsum(0)
    return float(ranked[(mass < top_p * mass[-1]).sum()])
