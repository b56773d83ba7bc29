"""The builtin engine's `Runner`: its model on a thread of its own."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING

from protocol import worker_pb2 as pb
from protocol.errors import SetupError
from protocol.logs import log
from worker.engines.adapter_files import AdapterFiles
from worker.engines.builtin.adapter_shapes import Adapter
from worker.engines.builtin.architecture import Architecture
from worker.engines.draft_files import draft_spec
from worker.engines.paged.runner import (
    AdapterMemory,
    Chunk,
    DraftModel,
    Drawn,
    RunnerInfo,
    TokenHistory,
)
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
        # Waits for a GPU's step, while the other thread launches the next.
        self._waiter = ThreadPoolExecutor(1, thread_name_prefix="waiter")
        self._grammars: GrammarCompiler | None = None

    async def open(self) -> RunnerInfo:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._load)

    async def prepare(self, history: TokenHistory) -> None:
        from worker.engines.builtin.options.rows import RowOptions  # It imports torch.

        assert self._grammars is not None
        guide = await self._grammars.guide(history)
        history.state = RowOptions(history.order.sampling, guide)

    async def run(self, chunks: Sequence[Chunk]) -> Drawn:
        return await self._run(self._model, chunks)

    async def add_adapter(self, files: AdapterFiles) -> AdapterMemory:
        bank = self._model.adapters
        adapter = await asyncio.to_thread(Adapter.read, files, bank.model)
        # Broken weights are refused now, and not when a request first needs them.
        await asyncio.to_thread(bank.read, adapter)
        adapters = bank.adapters.plus(adapter, self._spec.pool.max_loaded_adapters)
        await asyncio.wrap_future(self._thread.submit(bank.extend, adapters))
        return self._adapter_memory()

    def close(self) -> None:
        self._thread.shutdown(wait=False)
        self._waiter.shutdown(wait=False)
        if self._grammars is not None:
            self._grammars.close()

    async def _run(self, model: "BuiltinRunner", chunks: Sequence[Chunk]) -> Drawn:
        launched = self._thread.submit(model.launch, chunks)
        return await asyncio.wrap_future(self._waiter.submit(lambda: launched.result()()))

    def _adapter_memory(self) -> AdapterMemory:
        adapters = self._model.adapters.adapters
        return AdapterMemory(adapters.slots, self._load_adapter, tuple(adapters.adapters))

    async def _load_adapter(self, adapter_id: str, slot: int) -> None:
        bank = self._model.adapters
        contents = await asyncio.to_thread(bank.read, bank.adapters.adapters[adapter_id])
        await asyncio.wrap_future(self._thread.submit(bank.place, contents, slot))

    def _load(self) -> RunnerInfo:
        # Importing torch takes seconds, which the event loop cannot spare.
        from worker.engines.builtin.grammar.compiler import GrammarCompiler
        from worker.engines.builtin.runner import BuiltinRunner

        self._model = model = BuiltinRunner(self._spec)
        features = _OPTION_FEATURES
        try:
            self._grammars = GrammarCompiler(self._spec.model)
            features |= _GRAMMAR_FEATURES
        except (SetupError, ValueError) as error:
            log.warning(
                "structured output is disabled, because llguidance cannot use the tokeniser: %s",
                error,
            )
        draft = None
        if (spec := draft_spec(self._spec)) is not None:
            small = BuiltinRunner(spec, model.memory.total_blocks)
            draft = DraftModel(partial(self._run, small), small.vocab_size)
        return RunnerInfo(
            model.memory,
            model.precision.kv_dtype,
            model.vocab_size,
            features,
            # The key is compared with other workers' layouts, so it cannot be renamed.
            details={"products": "fp8"} if model.precision.fp8_linears else {},
            overlaps=True,
            host=model.host,
            adapters=self._adapter_memory(),
            draft=draft,
            expert_fraction=Architecture.read(self._spec.model.folder()).expert_fraction,
            prefix_sharing=model.prefix_sharing,
        )
