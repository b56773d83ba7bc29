"""The arguments of TensorRT-LLM that a pool's `engine_args` may not set, each with the reason."""

_HAND_OFF = "it would break the KV transfer from prefill to decode"
_ONE_ACTOR = "a worker runs its own ranks on the GPUs that Ray reserved for it"
RESERVED_ARGS = {
    "model": "set model",
    "revision": "set revision",
    "dtype": "set dtype",
    "load_format": "set weights",
    "tensor_parallel_size": "set tensor_parallel",
    "pipeline_parallel_size": "set pipeline_parallel",
    "moe_expert_parallel_size": "set expert_parallel",
    "moe_tensor_parallel_size": "set expert_parallel",
    "max_seq_len": "set max_context_tokens",
    "max_input_len": "set max_context_tokens",
    "max_num_tokens": "set step_tokens",
    "max_batch_size": "set max_sequences",
    "enable_chunked_prefill": "set chunked_prefill",
    "kv_cache_config.dtype": "set kv_dtype",
    "kv_cache_config.tokens_per_block": "set block_tokens",
    "kv_cache_config.max_tokens": "set kv_cache_tokens",
    "kv_cache_config.host_cache_size": "set host_kv_cache_gib",
    "speculative_config.decoding_type": "set speculation.method",
    "speculative_config.max_draft_len": "set speculation.draft_tokens",
    "speculative_config.advanced_sampling_mode": "any other mode ignores top_k or top_p",
    "speculative_config.is_public_pool": "one tenant's text would draft for another's",
    "cache_transceiver_config.kv_transfer_timeout_ms": "set transfer.lease_s",
    "cache_transceiver_config.backend": _HAND_OFF,
    "kv_connector_config": _HAND_OFF,
    "max_beam_width": _HAND_OFF,
    "num_postprocess_workers": _HAND_OFF,
    "backend": _HAND_OFF,
    "context_parallel_size": _ONE_ACTOR,
    "orchestrator_type": _ONE_ACTOR,
    "ray_placement_config": _ONE_ACTOR,
    "kv_cache_config.event_buffer_max_size": "the prefix index needs the KV events",
    "kv_cache_config.kv_events_config": "the prefix index needs the KV events",
    "enable_iter_perf_stats": "the load report needs the statistics",
    "skip_tokenizer_init": "guided decoding needs the tokeniser",
}
# Replacing one of these as a whole would drop the keys that Baton sets in it.
SECTIONS = (
    "kv_cache_config",
    "scheduler_config",
    "cache_transceiver_config",
    "speculative_config",
    "lora_config",
)
