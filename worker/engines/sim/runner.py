"""Runs the simulated model at the pace of a real one."""

import time
from collections.abc import Sequence

from protocol.block_keys import blocks_for
from protocol.model import ModelLimits
from worker.engines.paged.runner import Chunk
from worker.engines.sim.model import SimModel
from worker.engines.sim.words import word_tokens
from worker.settings import EngineSpec

_DEFAULT_KV_CACHE_TOKENS = 1 << 20


class SimRunner:
    kv_dtype = "uint64"

    def __init__(self, spec: EngineSpec) -> None:
        folder = spec.model.folder()
        kv_cache_tokens = spec.pool.kv_cache_tokens or _DEFAULT_KV_CACHE_TOKENS
        total_blocks = blocks_for(kv_cache_tokens, spec.block_tokens)
        self._model = SimModel(total_blocks, spec.block_tokens, word_tokens(folder))
        self._timing = spec.sim
        self.memory = self._model.memory
        self.vocab_size = ModelLimits.read(folder).vocab_size

    def run(self, chunks: Sequence[Chunk]) -> list[int]:
        started_s = time.monotonic()
        drawn = self._model.run(chunks)
        prefill_tokens = sum(len(chunk.tokens) - 1 for chunk in chunks)
        step_s = self._timing.step_ms / 1e3 + prefill_tokens / self._timing.prefill_tokens_per_s
        time.sleep(max(0, started_s + step_s - time.monotonic()))
        return drawn
