"""Refuses, before any worker starts, what TensorRT-LLM would fail on minutes later or never report.

It imports neither torch nor the library.
"""

from collections.abc import Mapping
from importlib.util import find_spec
from itertools import combinations
from pathlib import Path

from protocol.errors import SetupError
from protocol.layout import layout_mismatch
from worker.engines.external.checkpoint import CheckpointInfo
from worker.engines.trtllm.built_folder import check_built_folder
from worker.engines.trtllm.engine_args import check_engine_args
from worker.engines.trtllm.layout import kv_layout
from worker.settings import EngineSpec

INSTALL_HINT = (
    "use the image that deploy/Dockerfile builds, or run `pip install 'baton-serve[trtllm]'` "
    "(Linux, Python 3.12, CUDA 13, OpenMPI)"
)


def require_library() -> None:
    if find_spec("tensorrt_llm") is None:
        raise SetupError(f"engine trtllm needs TensorRT-LLM, which is missing: {INSTALL_HINT}")


def check_pools(pools: Mapping[str, EngineSpec]) -> None:
    """Raises SetupError, naming the pool and the key."""
    checkpoints = {name: CheckpointInfo.read(spec.model.folder()) for name, spec in pools.items()}
    for name, spec in pools.items():
        try:
            check_pool(spec, checkpoints[name])
        except SetupError as error:
            raise SetupError(f"pools.{name}: {error}") from None
    for (one, ours), (other, theirs) in combinations(pools.items(), 2):
        if ours.pool.role == theirs.pool.role:
            continue
        layouts = kv_layout(ours, checkpoints[one]), kv_layout(theirs, checkpoints[other])
        if fault := layout_mismatch(*layouts) or _pairing_fault(ours, theirs):
            raise SetupError(f"pools {one} and {other} cannot exchange KV: {fault}")


def check_pool(spec: EngineSpec, checkpoint: CheckpointInfo) -> None:
    pool = spec.pool
    check_engine_args(pool.engine_args)
    if fault := _parallel_fault(spec, checkpoint) or _settings_fault(spec):
        raise SetupError(fault)
    if pool.engine_dir:
        check_built_folder(spec, Path(pool.engine_dir))


def _parallel_fault(spec: EngineSpec, checkpoint: CheckpointInfo) -> str | None:
    pool = spec.pool
    degree = pool.tensor_parallel
    # With attention data parallelism every GPU has all the heads.
    if not pool.engine_args.get("enable_attention_dp"):
        if checkpoint.heads % degree:
            return f"tensor_parallel ({degree}) does not divide the {checkpoint.heads} heads"
        if checkpoint.kv_heads % degree and degree % checkpoint.kv_heads:
            return f"tensor_parallel ({degree}) does not divide the {checkpoint.kv_heads} KV heads"
    if pool.pipeline_parallel > checkpoint.layers:
        return (
            f"pipeline_parallel ({pool.pipeline_parallel}) exceeds the {checkpoint.layers} layers"
        )
    if pool.expert_parallel > 1 and not checkpoint.experts:
        return "expert_parallel needs a mixture-of-experts model"
    if checkpoint.experts % pool.expert_parallel:
        return (
            f"expert_parallel ({pool.expert_parallel}) does not divide "
            f"the {checkpoint.experts} experts"
        )
    return None


def _settings_fault(spec: EngineSpec) -> str | None:
    pool = spec.pool
    if spec.block_tokens < 2 or spec.block_tokens.bit_count() != 1:
        return f"block_tokens ({spec.block_tokens}) must be a power of two, 2 or more"
    if pool.chunked_prefill and spec.batching.step_tokens < spec.block_tokens:
        return f"step_tokens ({spec.batching.step_tokens}) is less than block_tokens"
    if 0 < spec.gpus < 1 and not pool.kv_cache_tokens:
        return "a worker that shares a GPU needs kv_cache_tokens, or it takes all free memory"
    if pool.role == "prefill" and not pool.engine_args.get("disable_overlap_scheduler", True):
        return "engine_args.disable_overlap_scheduler must stay true, or no KV is handed off"
    for section, key, value in (
        ("speculative_config", "speculation", pool.speculation),
        ("lora_config", "adapters", pool.adapters),
    ):
        if section in pool.engine_args and not value:
            return f"engine_args.{section} only adds to {key}, which is not set"
    return None


def _pairing_fault(ours: EngineSpec, theirs: EngineSpec) -> str | None:
    low, high = sorted((ours.pool.tensor_parallel, theirs.pool.tensor_parallel))
    if high % low:
        return f"tensor_parallel {high} is not a multiple of {low}"
    for name, source in ours.pool.adapters.items():
        if theirs.pool.adapters.get(name, source) != source:
            return f"adapters.{name} differs"
    return None
