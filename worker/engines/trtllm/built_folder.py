"""Checks the limits that `trtllm-build` baked into a folder against a pool's settings."""

from pathlib import Path

from protocol.errors import SetupError
from protocol.model import read_model_json
from worker.settings import EngineSpec

_FIXED_AT_BUILD = ("speculation", "adapters", "kv_dtype", "cuda_graphs", "expert_parallel")


def check_built_folder(spec: EngineSpec, folder: Path) -> None:
    """The library would lower most of these limits with only a warning, unknown to the router."""
    config = read_model_json(folder / "config.json", required=False)
    if not {"build_config", "pretrained_config"} <= config.keys():
        raise SetupError(f"engine_dir: {folder} has no config.json from trtllm-build")
    pool = spec.pool
    if keys := pool.set_keys(_FIXED_AT_BUILD):
        raise SetupError(f"{keys[0]} cannot be set together with engine_dir")

    build = config["build_config"]
    plugins = build.get("plugin_config") or {}
    mapping = config["pretrained_config"].get("mapping") or {}
    for key, ours, built in (
        ("tensor_parallel", pool.tensor_parallel, mapping.get("tp_size", 1)),
        ("pipeline_parallel", pool.pipeline_parallel, mapping.get("pp_size", 1)),
        ("block_tokens", spec.block_tokens, plugins.get("tokens_per_block")),
    ):
        if ours != built:
            raise SetupError(f"{key} is {ours}, but engine_dir was built for {built}")

    longest_step = spec.batching.step_tokens if pool.chunked_prefill else spec.max_context_tokens
    step_key = "step_tokens" if pool.chunked_prefill else "max_context_tokens"
    for key, ours, limit in (
        ("max_context_tokens", spec.max_context_tokens, "max_seq_len"),
        ("max_sequences", spec.batching.max_sequences, "max_batch_size"),
        (step_key, longest_step, "max_num_tokens"),
    ):
        if ours > (build.get(limit) or ours):
            raise SetupError(
                f"{key} is {ours}, but engine_dir was built with {limit} {build[limit]}"
            )

    if not plugins.get("use_paged_context_fmha"):
        raise SetupError(
            "engine_dir cannot reuse KV blocks: build it with --use_paged_context_fmha enable"
        )
