"""Describes the TensorRT-LLM engine to the registry.

Its checks refuse, before any worker starts, what the library would fail on minutes later or would
never report.
"""

from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from kvtransfer.exchange import Exchange
from protocol.errors import SetupError
from protocol.layout import layout_mismatch
from protocol.model import read_model_json
from worker.engines.definition import Dependency
from worker.engines.external.checkpoint import CheckpointInfo
from worker.engines.external.definition import ExternalDefinition
from worker.engines.external.engine_args import check_engine_args
from worker.engines.finding import Finding
from worker.engines.interface import Engine
from worker.engines.trtllm.built_folder import check_built_folder
from worker.engines.trtllm.layout import kv_layout
from worker.engines.trtllm.reserved_args import RESERVED_ARGS, SECTIONS
from worker.settings import EngineSpec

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

    def create(self, spec: EngineSpec, exchange: Exchange) -> Engine:
        from worker.engines.trtllm.engine import TrtllmEngine

        return TrtllmEngine(spec, exchange)

    def splits_heads(self, spec: EngineSpec) -> bool:
        return not spec.pool.engine_args.get("enable_attention_dp")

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
        layouts = (kv_layout(s, CheckpointInfo.read(s.model.folder())) for s in (ours, theirs))
        if mismatch := layout_mismatch(*layouts):
            return mismatch
        return super().pairing_fault(ours, theirs)

    def diagnose_installation(self) -> Iterator[Finding]:
        yield from self._diagnose_import("tensorrt_llm.llmapi", "the driver and OpenMPI")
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

    def transfer_buffer_tokens(self, spec: EngineSpec) -> int:
        transceiver = spec.pool.engine_args.get("cache_transceiver_config", {})
        # One buffer to send from and one to receive into.
        return 2 * int(transceiver.get("max_tokens_in_buffer") or spec.max_context_tokens)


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
    for section, key, value in (
        ("speculative_config", "speculation", pool.speculation),
        ("lora_config", "adapters", pool.adapters),
    ):
        if section in pool.engine_args and not value:
            return f"engine_args.{section} only adds to {key}, which is not set"
    return None
