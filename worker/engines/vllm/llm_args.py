"""The arguments of vLLM's `AsyncEngineArgs`, from a pool's settings and its role."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvtransfer.settings import TransferSettings
from worker.engines.adapter_files import AdapterFiles, fetch_folder
from worker.engines.external.checkpoint import CheckpointInfo
from worker.engines.external.engine_args import merge, step_budget_tokens
from worker.engines.vllm.hand_off_state import SIDE_CHANNEL_HOST
from worker.settings import EngineSpec, SpeculationSettings

# Baton's leases decide when blocks are freed, so vLLM's own must never end first.
_LIBRARY_LEASE_S = 24 * 3600
# Every adapter stays in host memory, as the file of one that was evicted may be gone.
MAX_ADDED_ADAPTERS = 256
# The only values that vLLM takes for `max_lora_rank`.
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def llm_args(spec: EngineSpec, folder: Path, adapters: Sequence[AdapterFiles]) -> dict[str, Any]:
    """All but the KV events and the connector. Blocks while a draft model downloads."""
    pool = spec.pool
    step_tokens = step_budget_tokens(spec)
    args: dict[str, Any] = {
        "model": str(folder),
        "tokenizer": str(spec.model.tokenizer_folder()),
        "dtype": spec.dtype,
        "kv_cache_dtype": pool.kv_dtype,
        "block_size": spec.block_tokens,
        "max_model_len": spec.max_context_tokens,
        "max_num_batched_tokens": step_tokens,
        "max_num_seqs": spec.batching.max_sequences,
        "enable_chunked_prefill": pool.chunked_prefill,
        "enforce_eager": pool.cuda_graphs is False,
        "tensor_parallel_size": pool.tensor_parallel,
        "pipeline_parallel_size": pool.pipeline_parallel,
        "enable_expert_parallel": pool.expert_parallel > 1,
        "distributed_executor_backend": "mp" if pool.parallel_gpus > 1 else "uni",
        "worker_cls": "worker.engines.vllm.rank.Rank",
        "scheduling_policy": "priority",
        # The router has applied the model's defaults already, and sends no images.
        "generation_config": "vllm",
        "language_model_only": True,
        # This turns off only vLLM's own log lines. Baton's logger still gets the statistics.
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
    }
    if spec.quantization != "auto":
        args["quantization"] = spec.quantization
    if spec.weights == "random":
        args["load_format"] = "dummy"
    if pool.gpu_memory_utilization:
        args["gpu_memory_utilization"] = pool.gpu_memory_utilization
    if pool.kv_cache_tokens:
        # vLLM keeps one block for itself.
        tokens = pool.kv_cache_tokens + spec.block_tokens
        args["kv_cache_memory_bytes"] = CheckpointInfo.read(folder).kv_bytes_per_gpu(spec, tokens)
        # With the size given, this is only how much of the GPU must be free at the start.
        args["gpu_memory_utilization"] = 0.01
    if adapters or pool.enable_lora:
        rank = pool.max_adapter_rank if pool.enable_lora else max(each.rank for each in adapters)
        count = len(adapters) + pool.enable_lora * MAX_ADDED_ADAPTERS
        args |= {
            "enable_lora": True,
            "max_loras": min(count, pool.max_loaded_adapters),
            "max_cpu_loras": count,
            "max_lora_rank": next((each for each in _LORA_RANKS if each >= rank), rank),
        }
    if pool.speculation:
        args["speculative_config"] = _speculative_config(pool.speculation)
    return merge(args, pool.engine_args)


def connector_args(spec: EngineSpec, transfer: TransferSettings, host: str) -> dict[str, Any]:
    """The arguments of `KVTransferConfig`."""
    args = {
        "kv_connector": "NixlConnector",
        "kv_connector_module_path": "worker.engines.vllm.connector",
        "kv_role": "kv_producer" if spec.pool.role == "prefill" else "kv_consumer",
        # The worker then computes the prompt, and knows to tell the router that the link failed.
        "kv_load_failure_policy": "fail",
        "kv_connector_extra_config": {
            SIDE_CHANNEL_HOST: host,
            "backends": [transfer.backend],
            "kv_lease_duration": _LIBRARY_LEASE_S,
        },
    }
    return merge(args, spec.pool.engine_args.get("kv_transfer_config", {}))


def _speculative_config(settings: SpeculationSettings) -> dict[str, Any]:
    config: dict[str, Any] = {
        "method": "draft_model" if settings.method == "draft" else settings.method,
        "num_speculative_tokens": settings.draft_tokens,
    }
    if settings.model:
        config["model"] = str(fetch_folder(settings.model, "speculation.model"))
    if settings.method == "ngram":
        config |= {"prompt_lookup_min": 1, "prompt_lookup_max": settings.ngram_tokens}
    return config
