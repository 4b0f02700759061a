# The 7B job with DeepSeek-V3 and 32k tokens, sized for 32 nodes of 8 NPUs of 64 GB, each with 1 TB
# of host memory. It has not run on them.
defaults: [qwen2.5-7b.yaml, _self_]
model:
  path: ../../models/DeepSeek-V3-bf16  # your bfloat16 copy, as the published weights are FP8
rollout:
  max_new_tokens: 16384
  max_context_tokens: 32768
  tensor_parallel: 4
  expert_parallel: 64
trainer:
  tensor_parallel: 8
  expert_parallel: 256
  adam_on_host: true
cluster:
  devices: 256
  address: auto
run:
  dir: ../../runs/deepseek-v3
