# The 7B job with Qwen3-235B-A22B and 32k tokens, sized for 16 nodes of 8 NPUs of 64 GB, each with
# 1 TB of host memory. It has not run on them.
defaults: [qwen2.5-7b.yaml, _self_]
model:
  path: Qwen/Qwen3-235B-A22B
rollout:
  max_new_tokens: 16384
  max_context_tokens: 32768
  tensor_parallel: 4
  expert_parallel: 16
trainer:  # a stage on each node, so that tokens reach their experts without leaving it
  tensor_parallel: 8
  pipeline_parallel: 16
  expert_parallel: 8
cluster:
  devices: 128
  address: auto
run:
  dir: ../../runs/qwen3-235b-a22b
