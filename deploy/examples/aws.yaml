# TensorRT-LLM on AWS, with the default nodes: an L40S for each prefill worker, an H100 for each
# decode worker. Put in your own AMI and image.
model: meta-llama/Llama-3.1-8B-Instruct   # gated: put HF_TOKEN in the secrets file
engine: trtllm
max_context_tokens: 16384
pools:
  prefill: {max_replicas: 6}
  decode: {max_replicas: 4}
autoscaling: {max_gpus: 8}
tenants:
  - {name: ops, api_key_env: OPS_KEY, admin: true}
deploy:
  provider: aws
  zone: us-west-2a
  machine_image: ami-0123456789abcdef0
  image: registry.example.com/baton:0.1.0
  secrets_file: ~/baton-secrets.env
  api_cidrs: [10.0.0.0/8]
