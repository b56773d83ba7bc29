# The builtin engine on GCP, installed from a checkout. Prefill runs on spot L4s, as a lost
# prefill worker costs only time, and decode on A100s. These nodes have no RDMA, so KV goes over
# TCP, and rendering warns of it.
model: Qwen/Qwen3-4B
engine: builtin
max_context_tokens: 16384
pools:
  prefill: {min_replicas: 0, max_replicas: 4}
  decode: {max_replicas: 2}
deploy:
  provider: gcp
  project: your-project
  zone: us-central1-a
  package: ~/baton
  pools:
    prefill: {spot: true}
