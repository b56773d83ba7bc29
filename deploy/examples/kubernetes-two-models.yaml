# Two models on one endpoint and one budget of GPUs. `code` holds no GPU while nobody uses it.
served_name: chat
models:
  chat:
    model: Qwen/Qwen3-8B
    slo: {ttft_ms: 500, tpot_ms: 30}
    pools:
      prefill: {accelerator: H100, min_replicas: 1, max_replicas: 4}
      decode: {accelerator: H100, min_replicas: 1, max_replicas: 6}
  code:
    model: Qwen/Qwen2.5-Coder-7B-Instruct
    pools:
      decode: {accelerator: H100, min_replicas: 0, max_replicas: 6}
engine: builtin
autoscaling: {max_gpus: 8}
deploy:
  image: registry.example.com/baton:0.1.0
  pools:
    # On the same nodes, a GPU that one model gives up is at once free for the other.
    decode: {gpus: 8}
    prefill: {share_nodes_with: decode}
    code-decode: {share_nodes_with: decode}
