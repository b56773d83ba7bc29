"""The builtin engine's `Runner`: its model on a thread of its own."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from protocol import worker_pb2 as pb
from protocol.errors import SetupError
from protocol.logs import log
from worker.engines.paged.runner import Chunk, Drawn, History, RunnerInfo
from worker.settings import EngineSpec

if TYPE_CHECKING:
    from worker.engines.builtin.grammar.compiler import GrammarCompiler
    from worker.engines.builtin.runner import BuiltinRunner

_OPTION_FEATURES = frozenset(
    {
        pb.FEATURE_LOGPROBS,
        pb.FEATURE_PROMPT_LOGPROBS,
        pb.FEATURE_PENALTIES,
        pb.FEATURE_LOGIT_BIAS,
        pb.FEATURE_MIN_P,
    }
)
_GRAMMAR_FEATURES = frozenset({pb.FEATURE_GRAMMAR, pb.FEATURE_GRAMMAR_RESUME, pb.FEATURE_LARK})


class ThreadedRunner:
    _model: "BuiltinRunner"

    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="runner")
        self._grammars: GrammarCompiler | None = None

    async def open(self) -> RunnerInfo:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._load)

    async def prepare(self, history: History) -> None:
        from worker.engines.builtin.options.rows import Options  # It imports torch.

        assert self._grammars is not None
        guide = await self._grammars.guide(history)
        history.state = Options(history.order.sampling, guide)

    async def run(self, chunks: Sequence[Chunk]) -> Drawn:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._thread, self._model.run, chunks)

    def close(self) -> None:
        self._thread.shutdown(wait=False)
        if self._grammars is not None:
            self._grammars.close()

    def _load(self) -> RunnerInfo:
        # Importing torch takes seconds, which the event loop cannot spare.
        from worker.engines.builtin.grammar.compiler import GrammarCompiler
        from worker.engines.builtin.runner import BuiltinRunner

        self._model = model = BuiltinRunner(self._spec)
        features = _OPTION_FEATURES
        try:
            self._grammars = GrammarCompiler(self._spec.model.folder())
            features |= _GRAMMAR_FEATURES
        except (SetupError, ValueError) as error:
            log.warning("grammars are off, as llguidance cannot use the tokeniser: %s", error)
        return RunnerInfo(model.memory, model.kv_dtype, model.vocab_size, features)
