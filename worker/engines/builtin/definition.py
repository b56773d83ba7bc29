"""Describes the builtin engine to the registry."""

from pathlib import Path

from kvtransfer.exchange import Exchange
from protocol.errors import SetupError
from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.sizing import Footprint, Precision, check_fit
from worker.engines.builtin.threaded import ThreadedRunner
from worker.engines.definition import EngineDefinition
from worker.engines.interface import Engine
from worker.engines.paged.engine import PagedEngine
from worker.settings import Batching, EngineSpec

# A CPU needs seconds for even this much, and no request can join or leave a running step.
_CPU_BATCHING = Batching(step_tokens=512, max_sequences=64)


class BuiltinDefinition(EngineDefinition):
    options = frozenset(
        {
            "adapters",
            "enable_lora",
            "gpu_memory_utilization",
            "host_kv_cache_gib",
            "kv_dtype: fp8",
            "role: auto",
            "speculation.method: ngram",
            "speculation.method: draft",
        }
    )
    is_auto_candidate = True
    quantizes_weights = True

    def create(self, spec: EngineSpec, exchange: Exchange) -> Engine:
        return PagedEngine(spec, exchange, ThreadedRunner(spec))

    def default_batching(self, role_default: Batching, gpus: float) -> Batching:
        return role_default if gpus else _CPU_BATCHING

    def least_memory_bytes(self, spec: EngineSpec, available_bytes: int) -> int:
        return check_fit(spec, available_bytes)

    def shares_prefixes(self, spec: EngineSpec) -> bool:
        return bool(spec.gpus) and Architecture.read(spec.model.folder()).can_share_prefixes

    def check_model(self, folder: Path) -> None:
        Architecture.read(folder)

    def check_gpu(self, spec: EngineSpec, compute_capability: tuple[int, int]) -> None:
        Precision.of(spec, Architecture.read(spec.model.folder())).check_gpu(compute_capability)

    def check_pool(self, spec: EngineSpec) -> None:
        if spec.pool.gpu_memory_utilization and not spec.gpus:
            raise SetupError(
                "gpu_memory_utilization is set, but the workers run on the CPU: "
                "size their KV cache with kv_cache_tokens"
            )
        # Sizing a worker checks its precision, its adapters and its draft model.
        Footprint.of(spec, Architecture.read(spec.model.folder()))
