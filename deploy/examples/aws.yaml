# TensorRT-LLM on AWS, with the default nodes: an L40S for each prefill worker, an H100 for each
# decode worker. These nodes have no EFA interfaces, so KV goes over TCP, and rendering warns of it.
# Put in your own AMI, image and instance profiles.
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
  image: 123456789012.dkr.ecr.us-west-2.amazonaws.com/baton:0.1.0
  initialization_commands:
    - >-
      aws ecr get-login-password --region us-west-2
      | docker login --username AWS --password-stdin 123456789012.dkr.ecr.us-west-2.amazonaws.com
  secrets_file: ~/baton-secrets.env
  api_cidrs: [10.0.0.0/8]
  # Every role may read the registry. The head's may also manage EC2 and pass on the workers' role.
  head: {overrides: {IamInstanceProfile: {Name: baton-head}}}
  pools:
    prefill: {overrides: {IamInstanceProfile: {Name: baton-worker}}}
    decode: {overrides: {IamInstanceProfile: {Name: baton-worker}}}
