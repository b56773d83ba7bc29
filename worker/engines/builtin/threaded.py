"""The builtin engine's `Runner`: its model on a thread of its own."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from worker.engines.paged.runner import Chunk, Drawn, GrammarError, History, RunnerInfo
from worker.settings import EngineSpec

if TYPE_CHECKING:
    from worker.engines.builtin.runner import BuiltinRunner


class ThreadedRunner:
    _model: "BuiltinRunner"

    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="runner")

    async def open(self) -> RunnerInfo:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._load)

    async def prepare(self, history: History) -> None:
        raise GrammarError("the builtin engine does not support grammars")

    async def run(self, chunks: Sequence[Chunk]) -> Drawn:
        loop = asyncio.get_running_loop()
        return Drawn(await loop.run_in_executor(self._thread, self._model.run, chunks))

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _load(self) -> RunnerInfo:
        # Importing torch takes seconds, which the event loop cannot spare.
        from worker.engines.builtin.runner import BuiltinRunner

        self._model = model = BuiltinRunner(self._spec)
        return RunnerInfo(model.memory, model.kv_dtype, model.vocab_size)
