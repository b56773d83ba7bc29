# Kubernetes without RDMA. All workers run in one pod, so KV moves between their GPUs by CUDA IPC.
# The pools scale within the pod's eight GPUs, and leave one free for a new revision's first worker.
model: Qwen/Qwen3-8B
engine: builtin
pools:
  prefill: {max_replicas: 3}
  decode: {accelerator: H100, max_replicas: 4}
deploy:
  image: registry.example.com/baton:0.1.0
  ray_version: 2.55.1
  pools:
    prefill: {share_nodes_with: decode}
    decode: {gpus: 8, max_nodes: 1}
