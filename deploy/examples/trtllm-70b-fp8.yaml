# A 70B FP8 model: prefill on four H100s, which is bound by compute, and decode on two H200s,
# one worker each, which is bound by memory. The nodes need RDMA between them.
# The pools split the KV heads differently, so each copy is made of many small pieces, which a
# bounce buffer gathers. TensorRT-LLM 1.2.1 has none: remove both engine_args for it.
model: nvidia/Llama-3.3-70B-Instruct-FP8
engine: trtllm
max_context_tokens: 32768
pools:
  prefill:
    role: prefill
    accelerator: H100
    tensor_parallel: 4
    kv_dtype: fp8
    step_tokens: 16384
    host_kv_cache_gib: 64
    engine_args: {cache_transceiver_config: {kv_cache_bounce_size_mb: 512}}
  decode:
    role: decode
    accelerator: H200
    min_replicas: 2
    kv_dtype: fp8
    max_sequences: 128
    engine_args: {cache_transceiver_config: {kv_cache_bounce_size_mb: 512}}
