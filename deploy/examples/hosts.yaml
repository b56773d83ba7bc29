# Machines of your own, which all mount the weights: two with four L40S each for prefill, and one
# with eight H200 for decode. KV moves over InfiniBand, and UCX chooses among each host's cards.
model: /mnt/models/Llama-3.1-8B-Instruct
served_name: llama
engine: builtin
pools:
  prefill: {min_replicas: 2, max_replicas: 8}
  decode: {min_replicas: 2, max_replicas: 8}
deploy:
  ssh_key: ~/.ssh/id_ed25519
  package: ~/baton_serve-0.1.0-py3-none-any.whl
  shared_paths: [/mnt/models]
  rdma: true
  head: {hosts: [10.0.0.10]}
  pools:
    prefill: {hosts: [10.0.0.11, 10.0.0.12], gpus: 4}
    decode: {hosts: [10.0.0.21], gpus: 8}
