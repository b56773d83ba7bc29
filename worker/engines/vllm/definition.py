"""Describes the vLLM engine to the registry."""

from collections.abc import Iterator

from kvtransfer.exchange import Exchange
from protocol.errors import SetupError
from protocol.layout import layout_mismatch
from worker.engines.definition import Dependency
from worker.engines.external.checkpoint import CheckpointInfo
from worker.engines.external.definition import ExternalDefinition
from worker.engines.external.engine_args import check_engine_args
from worker.engines.finding import Finding
from worker.engines.interface import Engine
from worker.engines.vllm.layout import kv_layout
from worker.engines.vllm.reserved_args import RESERVED_ARGS, SECTIONS
from worker.settings import EngineSpec

INSTALL_HINT = (
    "use the image that deploy/Dockerfile.vllm builds, or run `pip install 'baton-serve[vllm]'` "
    "(Linux, an NVIDIA GPU)"
)
# vLLM's attention kernels take blocks of a multiple of this many tokens.
_BLOCK_MULTIPLE = 16


class VllmDefinition(ExternalDefinition):
    options = ExternalDefinition.options | {
        "adapters",
        "chunked_prefill",
        "cuda_graphs",
        "enable_lora",
        "gpu_memory_utilization",
        "kv_dtype: fp8",
        "kv_dtype: nvfp4",
        "speculation.method: draft",
        "speculation.method: eagle3",
        "speculation.method: mtp",
        "speculation.method: ngram",
    }
    dependency = Dependency(
        title="vLLM",
        distribution="vllm",
        module="vllm",
        install_hint=INSTALL_HINT,
        dockerfile="deploy/Dockerfile.vllm",
        version_hint="constraints-vllm.txt has versions that fit vLLM",
    )
    is_auto_candidate = True
    quantizes_weights = True
    # vLLM moves the bytes, but with NIXL's Python package.
    transfers_kv_itself = False

    def create(self, spec: EngineSpec, exchange: Exchange) -> Engine:
        from worker.engines.vllm.engine import VllmEngine

        return VllmEngine(spec, exchange)

    def check_pool(self, spec: EngineSpec) -> None:
        check_engine_args(spec.pool.engine_args, RESERVED_ARGS, SECTIONS)
        super().check_pool(spec)
        if fault := _settings_fault(spec):
            raise SetupError(fault)

    def pairing_fault(self, ours: EngineSpec, theirs: EngineSpec) -> str | None:
        if max(ours.pool.pipeline_parallel, theirs.pool.pipeline_parallel) > 1:
            return "vLLM cannot transfer KV with pipeline_parallel, so keep only the decode pool"
        layouts = (kv_layout(s, CheckpointInfo.read(s.model.folder())) for s in (ours, theirs))
        return layout_mismatch(*layouts) or super().pairing_fault(ours, theirs)

    def diagnose_installation(self) -> Iterator[Finding]:
        return self._diagnose_import("vllm.v1.engine.async_llm", "the driver and torch's version")


def _settings_fault(spec: EngineSpec) -> str | None:
    pool = spec.pool
    if spec.block_tokens % _BLOCK_MULTIPLE:
        return f"block_tokens ({spec.block_tokens}) must be a multiple of {_BLOCK_MULTIPLE}"
    if pool.expert_parallel not in (1, pool.tensor_parallel):
        return (
            f"expert_parallel ({pool.expert_parallel}) must equal tensor_parallel "
            f"({pool.tensor_parallel}), because vLLM spreads experts over all of a worker's GPUs"
        )
    if "speculative_config" in pool.engine_args and not pool.speculation:
        return "engine_args.speculative_config only adds to speculation, which is not set"
    return None
