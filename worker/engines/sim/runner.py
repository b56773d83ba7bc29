"""Runs the simulated model with the step times of a real one."""

import asyncio
from collections.abc import Sequence

from protocol.model import ModelLimits
from worker.engines.paged.runner import (
    Chunk,
    Drawn,
    GrammarError,
    RunnerInfo,
    StepWork,
    TokenHistory,
)
from worker.engines.sim.host import SimHostMemory
from worker.engines.sim.model import SimModel
from worker.engines.sim.sizes import pool_blocks, prefix_sharing
from worker.engines.sim.words import word_tokens
from worker.settings import EngineSpec

# An event loop's timers ring up to this much late. The next step makes up for it.
_TIMER_SLACK_S = 0.002


class SimRunner:
    """It needs no thread, so one process can hold many."""

    def __init__(self, spec: EngineSpec, words: Sequence[int], vocab_size: int) -> None:
        self._model = SimModel(pool_blocks(spec), spec.block_tokens, words)
        self._host = SimHostMemory.of(spec, self._model.memory)
        self._timing = spec.timing
        self._sharing = prefix_sharing(spec)
        self._vocab_size = vocab_size
        self._step_ends_s = 0.0

    @classmethod
    def for_spec(cls, spec: EngineSpec) -> "SimRunner":
        folder = spec.model.folder()
        return cls(
            spec, word_tokens(spec.model.tokenizer_folder()), ModelLimits.read(folder).vocab_size
        )

    async def open(self) -> RunnerInfo:
        return RunnerInfo(
            self._model.memory,
            "uint64",
            self._vocab_size,
            host=self._host,
            expert_fraction=self._timing.expert_fraction,
            prefix_sharing=self._sharing,
        )

    async def prepare(self, history: TokenHistory) -> None:
        raise GrammarError("the sim engine does not support grammars")

    async def run(self, chunks: Sequence[Chunk]) -> Drawn:
        clock = asyncio.get_running_loop().time
        began_s = clock()
        if began_s - self._step_ends_s < _TIMER_SLACK_S:
            began_s = self._step_ends_s
        self._step_ends_s = began_s + self._timing.step_s(StepWork.of(chunks, self._sharing))
        drawn = Drawn(self._model.run(chunks))
        await asyncio.sleep(self._step_ends_s - clock())
        return drawn

    def close(self) -> None:
        pass
