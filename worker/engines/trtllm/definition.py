"""Describes the TensorRT-LLM engine to the registry.

Its checks refuse, before any worker starts, what the library would fail on minutes later or would
never report.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from importlib import metadata
from pathlib import Path

from kvtransfer.exchange import Exchange
from protocol.errors import SetupError
from protocol.layout import layout_mismatch
from protocol.model import read_model_json
from worker.engines.definition import Dependency, EngineFactory
from worker.engines.external.checkpoint import CheckpointInfo
from worker.engines.external.definition import ExternalDefinition
from worker.engines.external.engine_args import check_engine_args, value_at
from worker.engines.finding import Finding
from worker.engines.interface import Engine
from worker.engines.trtllm import releases
from worker.engines.trtllm.built_folder import check_built_folder
from worker.engines.trtllm.layout import kv_layout
from worker.engines.trtllm.mpi import has_mpi, spawn_fault
from worker.engines.trtllm.reserved_args import RESERVED_ARGS, SECTIONS
from worker.settings import EngineSpec, PoolSettings

INSTALL_HINT = (
    "use the image that deploy/Dockerfile builds, or run `pip install 'baton-serve[trtllm]'` "
    "(Linux, Python 3.12, CUDA 13, OpenMPI)"
)
_TITLE = "TensorRT-LLM"


class TrtllmDefinition(ExternalDefinition):
    options = ExternalDefinition.options | {
        "adapters",
        "chunked_prefill",
        "cuda_graphs",
        "engine_dir",
        "host_kv_cache_gib",
        "kv_dtype: fp8",
        "kv_dtype: nvfp4",
        "speculation.method: draft",
        "speculation.method: eagle3",
        "speculation.method: mtp",
        "speculation.method: ngram",
    }
    dependency = Dependency(
        title=_TITLE,
        distribution="tensorrt-llm",
        module="tensorrt_llm",
        install_hint=INSTALL_HINT,
        version_hint="the newest Ray that works with TensorRT-LLM 1.2.1 is 2.55.1",
    )
    is_auto_candidate = True
    default_host_kv_cache_gib = releases.DEFAULT_HOST_TIER_GIB

    def create(self, spec: EngineSpec, exchange: Exchange) -> Engine:
        from worker.engines.trtllm.engine import TrtllmEngine
        from worker.engines.trtllm.shared_runtime import SharedRuntime

        return TrtllmEngine(spec, SharedRuntime(spec), None, exchange)

    def workers_per_replica(self, pool: PoolSettings) -> int:
        return releases.attention_ranks(pool)

    def rank_factories(self, spec: EngineSpec) -> list[EngineFactory]:
        from worker.engines.trtllm.engine import TrtllmEngine
        from worker.engines.trtllm.shared_runtime import SharedRuntime

        if (ranks := self.workers_per_replica(spec.pool)) == 1:
            return super().rank_factories(spec)
        shared = SharedRuntime(spec)
        return [partial(TrtllmEngine, spec, shared, rank) for rank in range(ranks)]

    def splits_heads(self, spec: EngineSpec) -> bool:
        return releases.attention_ranks(spec.pool) == 1

    def check_model(self, folder: Path) -> None:
        if "build_config" in read_model_json(folder / "config.json"):
            raise SetupError(
                f"model: {folder} was made by trtllm-build; give it as a pool's engine_dir, "
                "and the checkpoint that it was built from as model"
            )
        super().check_model(folder)

    def check_pool(self, spec: EngineSpec) -> None:
        check_engine_args(spec.pool.engine_args, RESERVED_ARGS, SECTIONS)
        super().check_pool(spec)
        if fault := _settings_fault(spec):
            raise SetupError(fault)
        if spec.pool.engine_dir:
            check_built_folder(spec, Path(spec.pool.engine_dir))

    def pairing_fault(self, ours: EngineSpec, theirs: EngineSpec) -> str | None:
        checkpoint = CheckpointInfo.read(ours.model.folder())
        for spec in (ours, theirs):
            if obstacle := releases.transfer_obstacle(spec.pool, checkpoint):
                return obstacle
        layouts = (kv_layout(s, CheckpointInfo.read(s.model.folder())) for s in (ours, theirs))
        if mismatch := layout_mismatch(*layouts):
            return mismatch
        return super().pairing_fault(ours, theirs)

    def diagnose_installation(self) -> Iterator[Finding]:
        yield from self._diagnose_import("tensorrt_llm.llmapi", "the driver and OpenMPI")
        if not releases.is_supported(release := releases.installed_release()):
            remedy = f"the supported releases are {releases.SUPPORTED_RELEASES}"
            yield Finding("warn", _TITLE, f"release {release} is not supported", remedy)
        wheels = [
            name for name in ("nixl-cu12", "nixl-cu13") if [*metadata.distributions(name=name)]
        ]
        if wheels and self.is_installed():
            yield Finding(
                "warn",
                _TITLE,
                "NIXL's wheel brings a second UCX, which can crash TensorRT-LLM's KV transfers",
                f"pip uninstall nixl {' '.join(wheels)}, unless a builtin pool needs it",
            )

    def diagnose_pool(
        self, topic: str, spec: EngineSpec, free_gpu_bytes: Mapping[int, int]
    ) -> Iterator[Finding]:
        if self.is_installed() and has_mpi():
            if fault := spawn_fault(spec.pool.parallel_gpus):
                yield Finding("fail", topic, fault, "TensorRT-LLM needs a working Open MPI")
            else:
                yield Finding("ok", topic, "MPI can spawn a worker's ranks")
        yield from super().diagnose_pool(topic, spec, free_gpu_bytes)

    def transfer_buffer_bytes(self, spec: EngineSpec) -> int:
        """There is one buffer to send from and one to receive into."""
        transceiver = spec.pool.engine_args.get("cache_transceiver_config", {})
        if not releases.uses_cpp_transceiver(spec.pool):
            return 2 * (int(transceiver.get("kv_cache_bounce_size_mb") or 0) << 20)
        tokens = int(transceiver.get("max_tokens_in_buffer") or spec.max_context_tokens)
        checkpoint = CheckpointInfo.read(spec.model.folder())
        return 2 * checkpoint.kv_bytes_per_gpu(spec, tokens, splits_heads=self.splits_heads(spec))


def _settings_fault(spec: EngineSpec) -> str | None:
    pool = spec.pool
    if spec.block_tokens < 2 or spec.block_tokens.bit_count() != 1:
        return f"block_tokens ({spec.block_tokens}) must be a power of two, 2 or more"
    if pool.chunked_prefill and spec.batching.step_tokens < spec.block_tokens:
        return f"step_tokens ({spec.batching.step_tokens}) is less than block_tokens"
    if pool.role == "prefill" and not pool.engine_args.get("disable_overlap_scheduler", True):
        return (
            "engine_args.disable_overlap_scheduler must stay true on a prefill pool, "
            "or its KV cannot be transferred"
        )
    if pool.speculation and pool.pipeline_parallel > 1:
        return "speculation cannot be used with pipeline_parallel"
    if value_at(pool.engine_args, "sampler_type") == "TRTLLMSampler" and releases.is_late_release():
        return (
            "engine_args.sampler_type: only TensorRT-LLM 1.2 has TRTLLMSampler. Remove the key, "
            "as later releases apply penalties, seed and min_p without it"
        )
    for section, key, value in (
        ("speculative_config", "speculation", pool.speculation),
        ("lora_config", "adapters", pool.adapters),
    ):
        if section in pool.engine_args and not value:
            return f"engine_args.{section} only adds to {key}, which is not set"
    return None
