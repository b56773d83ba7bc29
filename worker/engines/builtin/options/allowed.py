"""The parts that rule tokens out: an order's grammar, and min_p."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from worker.engines.builtin.grammar.masks import MaskMaker
from worker.engines.builtin.options.rows import Row
from worker.engines.builtin.upload import upload, upload_indices


class Grammars:
    """On a GPU, the masks are computed while the forward pass runs."""

    def __init__(self, device: torch.device) -> None:
        self._maker = MaskMaker()
        self._bits = torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8, device=device)

    def wants(self, row: Row) -> bool:
        return row.options.guide is not None

    def apply(self, logits: Tensor, rows: Sequence[Row]) -> None:
        vocab_size, device = logits.shape[1], logits.device
        guides = [guide for row in rows if (guide := row.options.guide)]
        for guide, row in zip(guides, rows, strict=True):
            guide.follow(row.history.tokens)
        masks = self._maker.masks(guides)
        for guide, row, mask in zip(guides, rows, masks, strict=True):
            guide.settle(mask, row.banned_tokens, vocab_size)
        bits = upload(torch.from_numpy(masks), device)[:, :, None] & self._bits
        forbidden = bits.flatten(1)[:, :vocab_size] == 0
        numbers = upload_indices([row.number for row in rows], device)
        scores = logits.index_select(0, numbers)
        logits.index_copy_(0, numbers, scores.masked_fill_(forbidden, -math.inf))


class MinP:
    """Cuts after the temperature and before top-k and top-p, as vLLM does."""

    def wants(self, row: Row) -> bool:
        return row.options.min_p_gap is not None

    def apply(self, logits: Tensor, rows: Sequence[Row]) -> None:
        vocab_size, device = logits.shape[1], logits.device
        # The sampler would ban these too late: the cut is measured from a token that can be drawn.
        banned = [
            row.number * vocab_size + token
            for row in rows
            if row.options.guide is None
            for token in row.banned_tokens
        ]
        logits.view(-1).index_fill_(0, upload_indices(banned, device), -math.inf)
        gaps = upload(torch.tensor([[row.options.min_p_gap] for row in rows]), device)
        numbers = upload_indices([row.number for row in rows], device)
        scores = logits.index_select(0, numbers)
        unlikely = scores < scores.amax(1, keepdim=True) - gaps
        logits.index_copy_(0, numbers, scores.masked_fill_(unlikely, -math.inf))
