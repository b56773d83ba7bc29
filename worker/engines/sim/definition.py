"""Describes the simulated engine to the registry."""

from kvtransfer.exchange import Exchange
from worker.engines.definition import EngineDefinition
from worker.engines.interface import Engine
from worker.engines.paged.engine import PagedEngine
from worker.engines.sim.runner import SimRunner
from worker.engines.sim.words import word_tokens
from worker.settings import EngineSpec


class SimDefinition(EngineDefinition):
    options = frozenset({"host_kv_cache_gib", "role: auto"})
    gpu_use = "never"
    needs_weights = False
    is_simulated = True

    def create(self, spec: EngineSpec, exchange: Exchange) -> Engine:
        return PagedEngine(spec, exchange, SimRunner.for_spec(spec))

    def check_pool(self, spec: EngineSpec) -> None:
        word_tokens(spec.model.tokenizer_folder())
