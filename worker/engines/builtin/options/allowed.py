"""The parts that rule tokens out: an order's grammar, and min_p."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from worker.engines.builtin.grammar.masks import MaskMaker
from worker.engines.builtin.options.rows import Row
from worker.engines.builtin.upload import upload, upload_indices


class GrammarMasks:
    """Computes a step's masks on a thread of its own, while the forward pass is queued and run."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._maker = MaskMaker()
        self._vocab_size = vocab_size
        self._device = device
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="masks")

    def start(
        self, rows: Sequence[Row], previous_tokens: Callable[[], list[int]]
    ) -> Callable[[], Tensor]:
        """What it returns waits for a mask for each row, as `Shaping.masks` has them.

        A mask depends on the row's last token, so the thread may wait for `previous_tokens`.
        """
        guides = [guide for row in rows if (guide := row.options.guide)]
        # Pinned memory is not copied again on its way to a GPU.
        words = torch.empty(
            (len(guides), guides[0].mask_words),
            dtype=torch.int32,
            pin_memory=self._device.type == "cuda",
        )
        buffer = words.numpy()

        def fill() -> None:
            drawn = previous_tokens() if any(row.last_token < 0 for row in rows) else []
            last_tokens = []
            for guide, row in zip(guides, rows, strict=True):
                guide.follow(row.history.tokens, row.position - 1)
                token = drawn[~row.last_token] if row.last_token < 0 else row.last_token
                if guide.advance(row.position - 1, token):
                    last_tokens.append((guide, token))
            self._maker.consume(last_tokens)
            for guide, row, mask in zip(
                guides, rows, self._maker.fill(guides, buffer), strict=True
            ):
                guide.settle(mask, row.banned_tokens, self._vocab_size)

        filling = self._thread.submit(fill)

        def finish() -> Tensor:
            filling.result()
            return words.to(self._device, non_blocking=True)

        return finish


def cut_by_min_p(logits: Tensor, rows: Sequence[Row]) -> None:
    """Change these rows of the step's float32 logits in place.

    The cut comes after the temperature and before top-k and top-p, as it does in vLLM.
    """
    vocab_size, device = logits.shape[1], logits.device
    # The sampler would ban these too late: the cut is measured from a token that can be drawn.
    banned = [
        row.number * vocab_size + token
        for row in rows
        if row.options.guide is None
        for token in row.banned_tokens
    ]
    logits.view(-1).index_fill_(0, upload_indices(banned, device), -math.inf)
    gaps = [[math.inf]] * len(logits)
    for row in rows:
        gaps[row.number] = [row.options.min_p_gap or 0.0]
    cuts = logits.amax(1, keepdim=True) - upload(torch.tensor(gaps), device)
    logits.masked_fill_(logits < cuts, -math.inf)
