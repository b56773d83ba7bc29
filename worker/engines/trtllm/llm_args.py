"""The arguments of the library's `LLM`, from a pool's settings and its role."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvtransfer.settings import TransferSettings
from worker.engines.adapter_files import fetch_folder
from worker.engines.external.checkpoint import CheckpointInfo
from worker.engines.external.engine_args import merge, step_budget_tokens
from worker.engines.trtllm.adapters import LibraryAdapter, lora_config
from worker.engines.trtllm.library import Library
from worker.engines.trtllm.releases import (
    DEFAULT_HOST_TIER_GIB,
    attention_ranks,
    is_late_release,
    transfer_obstacle,
    uses_cpp_transceiver,
)
from worker.settings import EngineSpec, SpeculationSettings

# Several seconds of the busiest worker's events; an overflow empties its part of the prefix index.
_EVENT_BUFFER_EVENTS = 100_000


def llm_args(
    spec: EngineSpec,
    folder: Path,
    transfer: TransferSettings,
    adapters: Mapping[str, LibraryAdapter],
    library: Library,
    guided_backend: str,
) -> dict[str, Any]:
    """Blocks while a draft model downloads."""
    pool, checkpoint = spec.pool, CheckpointInfo.read(folder)
    step_tokens = step_budget_tokens(spec)
    args: dict[str, Any] = {
        "tensor_parallel_size": pool.tensor_parallel,
        "pipeline_parallel_size": pool.pipeline_parallel,
        "max_seq_len": spec.max_context_tokens,
        "max_num_tokens": step_tokens,
        "max_batch_size": min(spec.batching.max_sequences, step_tokens),
        "enable_chunked_prefill": pool.chunked_prefill,
        "guided_decoding_backend": guided_backend,
        "kv_cache_config": _kv_cache_config(spec, checkpoint),
        "cache_transceiver_config": _transceiver_config(spec, transfer),
    }
    if library.takes_priority:
        args["scheduler_config"] = {"waiting_queue_policy": "priority"}
    if pool.engine_dir:
        args |= {"model": pool.engine_dir, "tokenizer": str(folder)}
    else:
        args |= {"model": str(folder)} | _checkpoint_args(spec, args["max_batch_size"], library)
    if spec.model.tokenizer:
        args["tokenizer"] = str(spec.model.tokenizer_folder())
    if adapters:
        args["lora_config"] = lora_config(adapters, pool.max_loaded_adapters)
    args = merge(args, pool.engine_args)
    if transfer_obstacle(pool, checkpoint):
        del args["cache_transceiver_config"]
    if pool.speculation:
        extra = args.get("speculative_config", {})
        args["speculative_config"] = _speculative_config(pool.speculation, extra, library.api)
    return args


def hold_s(transfer: TransferSettings) -> float:
    """How long the library keeps unread KV: enough for a reader that comes at the last moment."""
    return transfer.lease_s + transfer.timeout_s


def _transceiver_config(spec: EngineSpec, transfer: TransferSettings) -> dict[str, Any]:
    config = {"backend": "NIXL", "kv_transfer_timeout_ms": math.ceil(hold_s(transfer) * 1000)}
    # The Python transceiver has no such buffer, and the size would only limit it.
    if uses_cpp_transceiver(spec.pool):
        config["max_tokens_in_buffer"] = spec.max_context_tokens
    return config


def _kv_cache_config(spec: EngineSpec, checkpoint: CheckpointInfo) -> dict[str, Any]:
    pool = spec.pool
    config: dict[str, Any] = {
        "tokens_per_block": spec.block_tokens,
        "event_buffer_max_size": _EVENT_BUFFER_EVENTS,
        "dtype": pool.kv_dtype,
    }
    if pool.kv_cache_tokens:
        config["max_tokens"] = pool.kv_cache_tokens
    if pool.host_kv_cache_gib:
        config["host_cache_size"] = pool.host_kv_bytes
    elif is_late_release():
        config["host_cache_size"] = _default_host_tier_bytes(spec, checkpoint)
    # Late releases choose for each model. Earlier ones default to reuse, and then assert.
    if checkpoint.has_recurrent_state and not is_late_release():
        config["enable_block_reuse"] = False
    # On 1.2, reusing part of a block that is being sent can free a request that is still in use.
    if pool.role == "prefill" and not is_late_release():
        config["enable_partial_reuse"] = False
    return config


def _default_host_tier_bytes(spec: EngineSpec, checkpoint: CheckpointInfo) -> int:
    """Unset, the library pins as much as the GPU's pool, whatever the container's limit. With
    none, its scheduler has nowhere to put a paused request, and can deadlock."""
    size_bytes = DEFAULT_HOST_TIER_GIB << 30
    if tokens := spec.pool.kv_cache_tokens:
        splits_heads = attention_ranks(spec.pool) == 1
        return min(size_bytes, checkpoint.kv_bytes_per_gpu(spec, tokens, splits_heads=splits_heads))
    return size_bytes


def _checkpoint_args(spec: EngineSpec, max_batch_size: int, library: Library) -> dict[str, Any]:
    """Those that only the PyTorch backend takes."""
    pool = spec.pool
    decodes = pool.role == "decode"
    # Graphs serve decode steps only, and 1.2 cannot apply an adapter inside one.
    graphs = decodes and not pool.adapters if pool.cuda_graphs is None else pool.cuda_graphs
    method = pool.speculation and pool.speculation.method
    # Releases with this field run a draft model inside the model's own step.
    drafts_apart = (
        "advanced_sampling_mode" not in library.api.DraftTargetDecodingConfig.model_fields
    )
    drafts_between_steps = method == "ngram" or (method == "draft" and drafts_apart)
    args: dict[str, Any] = {
        "dtype": spec.dtype,
        "max_input_len": spec.max_context_tokens,
        "enable_iter_perf_stats": True,
        "disable_overlap_scheduler": not decodes or drafts_between_steps,
        "cuda_graph_config": (
            {"max_batch_size": max_batch_size, "enable_padding": True} if graphs else None
        ),
    }
    if spec.weights == "random":
        args["load_format"] = "dummy"
    if pool.expert_parallel > 1:
        args["moe_expert_parallel_size"] = pool.expert_parallel
        args["moe_tensor_parallel_size"] = pool.tensor_parallel // pool.expert_parallel
    return args


def _speculative_config(settings: SpeculationSettings, extra: Mapping[str, Any], api: Any) -> Any:
    """An object, because 1.2 ignores the `decoding_type` of a mapping."""
    config_class = {
        "ngram": api.NGramDecodingConfig,
        "eagle3": getattr(api, "Eagle3DecodingConfig", None) or api.EagleDecodingConfig,
        "mtp": api.MTPDecodingConfig,
        "draft": api.DraftTargetDecodingConfig,
    }[settings.method]
    fields = config_class.model_fields
    values: dict[str, Any] = {"max_draft_len": settings.draft_tokens}
    if settings.model:
        key = "speculative_model" if "speculative_model" in fields else "speculative_model_dir"
        values[key] = str(fetch_folder(settings.model, "speculation.model"))
    if settings.method == "ngram":
        values["max_matching_ngram_size"] = settings.ngram_tokens
        # The shared pool is never emptied, and would draft from other tenants' text.
        values["is_public_pool"] = False
    else:
        if "allow_advanced_sampling" in fields and "advanced_sampling_mode" not in fields:
            values["allow_advanced_sampling"] = True
        if "enable_penalty" in fields:
            values["enable_penalty"] = True
    # Where this still has a default, it overrides max_draft_len.
    if getattr(fields.get("num_nextn_predict_layers"), "default", None):
        values["num_nextn_predict_layers"] = settings.draft_tokens
    return config_class(**values | dict(extra))
