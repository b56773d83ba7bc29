# A 70B FP8 model on Kubernetes, with H100 prefill and H200 decode. It serves on while the head
# pod is replaced, as Ray keeps its state in Redis. KV moves between pods over RDMA.
model: nvidia/Llama-3.3-70B-Instruct-FP8
engine: trtllm
max_context_tokens: 32768
router: {min_replicas: 2}
pools:
  prefill: {accelerator: H100, tensor_parallel: 4, kv_dtype: fp8, max_replicas: 3}
  decode: {accelerator: H200, kv_dtype: fp8, min_replicas: 2, max_replicas: 8}
autoscaling: {max_gpus: 16}
tenants:
  - {name: ops, api_key_env: OPS_KEY, admin: true}
deploy:
  image: registry.example.com/baton:0.1.0
  ray_version: 2.61.0
  env: {HF_HOME: /hub}
  kubernetes:
    namespace: baton
    image_pull_secrets: [registry-login]
    rdma_resource: rdma/ib   # the name that your RDMA device plugin offers
    volume_claims: {/hub: hub-cache}
    client_namespaces: [apps]
    monitoring_namespace: monitoring
    redis_address: redis.baton.svc:6379
  pools:
    decode: {memory_gib: 128}
