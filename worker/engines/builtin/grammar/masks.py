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

# A mask mostly takes well under a millisecond.
_SLOW_S = 0.02
# How long one grammar's slow masks may hold up the other streams, in all.
_DELAY_LIMIT_S = 1.0
# The node's other workers need processors too.
_MOST_THREADS = 8


class MaskMaker:
    def __init__(self) -> None:
        self._seeks_culprit = False

    def masks(self, guides: Sequence[Guide]) -> Mask:
        """A row for each guide, for it to `settle`. One that is too slow gets a fault."""
        words = np.zeros((len(guides), guides[0].mask_bytes // 4), np.int32)
        if self._seeks_culprit or len(guides) == 1:
            slow = [_fill_timed(guide, words, row) for row, guide in enumerate(guides)]
            self._seeks_culprit = any(slow)
        else:
            began_s = time.monotonic()
            matchers = [(guide.matcher, row) for row, guide in enumerate(guides)]
            fill_next_token_bitmask_par(self._executor, matchers, words)
            self._seeks_culprit = time.monotonic() - began_s > _SLOW_S
        return words.view(np.uint8)

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor(min(_MOST_THREADS, os.cpu_count() or 1))


def _fill_timed(guide: Guide, words: NDArray[np.int32], row: int) -> bool:
    """Returns whether it was slow, by processor time: a busy machine is no grammar's fault."""
    began_s = time.thread_time()
    fill_next_token_bitmask(guide.matcher, words, row)
    if (spent_s := time.thread_time() - began_s) <= _SLOW_S:
        return False
    guide.delay_s += spent_s
    if guide.delay_s > _DELAY_LIMIT_S:
        guide.fault = "the grammar is too costly to follow"
    return True
