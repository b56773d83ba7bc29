# An 8B model on vLLM, with one GPU for prefill and one for decode.
model: Qwen/Qwen3-8B
engine: vllm
max_context_tokens: 32768
pools:
  prefill: {min_replicas: 1}
  decode: {min_replicas: 1}
