"""A step's token masks, computed together and without the GIL."""

import os
import time
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from llguidance import LLExecutor
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

from worker.engines.builtin.grammar.guide import Guide, Mask

# What each mask may take. Most take well under a millisecond.
_ALLOWANCE_S = 0.02
# A grammar that falls this far behind its allowance is ended: every stream waits for it.
_OVERRUN_LIMIT_S = 1.0
# What each mask adds to a batch's allowance, so that a batch is not slow just for being large.
_BATCH_SHARE_S = 0.001
# The node's other workers need processors too.
_THREADS = min(8, os.cpu_count() or 1)


class MaskMaker:
    def consume(self, tokens: Sequence[tuple[Guide, int]]) -> None:
        """Give each guide's matcher its next token."""
        pairs = [(guide.matcher, token) for guide, token in tokens]
        # The release of llguidance that TensorRT-LLM pins has no call for a batch.
        if len(pairs) > 1 and hasattr(LLExecutor, "consume_token_par"):
            matched = self._executor.consume_token_par(pairs)
        else:
            matched = [matcher.consume_token(token) for matcher, token in pairs]
        for (guide, _), matches in zip(tokens, matched, strict=True):
            if not matches:
                guide.note_mismatch()

    def fill(self, guides: Sequence[Guide], words: NDArray[np.int32]) -> Mask:
        """Write a row for each guide, for it to `settle`. One that is too slow gets a fault."""
        together = {}
        for row, guide in enumerate(guides):
            if guide.is_suspect or len(guides) == 1:
                _fill_timed(guide, words, row)
            else:
                together[row] = guide
        if together:
            began_s = time.monotonic()
            matchers = [(guide.matcher, row) for row, guide in together.items()]
            fill_next_token_bitmask_par(self._executor, matchers, words)
            # The batch does not say who was slow, so next time each is timed alone.
            allowance_s = _ALLOWANCE_S + _BATCH_SHARE_S * len(together) / _THREADS
            was_slow = time.monotonic() - began_s > allowance_s
            for guide in together.values():
                guide.is_suspect = was_slow
        return words.view(np.uint8)

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor(_THREADS)


def _fill_timed(guide: Guide, words: NDArray[np.int32], row: int) -> None:
    # Processor time, as a busy machine is no grammar's fault.
    began_s = time.thread_time()
    fill_next_token_bitmask(guide.matcher, words, row)
    guide.overrun_s = max(0, guide.overrun_s + time.thread_time() - began_s - _ALLOWANCE_S)
    guide.is_suspect = guide.overrun_s > 0
    if guide.overrun_s > _OVERRUN_LIMIT_S:
        guide.fault = "computing the grammar's token mask takes too long"
