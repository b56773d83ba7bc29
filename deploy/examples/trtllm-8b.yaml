# An 8B model on two GPUs of 40 GB or more: one prefills, one decodes.
model: meta-llama/Llama-3.1-8B-Instruct   # gated: set HF_TOKEN
engine: trtllm
# On TensorRT-LLM 1.2.1, each worker sets aside transfer buffers for two prompts of this length.
max_context_tokens: 16384
pools:
  prefill:
    role: prefill
  decode:
    role: decode
    max_sequences: 256
