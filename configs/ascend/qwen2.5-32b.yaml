# The 7B job with a 32B model, sized for two nodes of 8 NPUs of 64 GB. It has not run on them.
defaults: [qwen2.5-7b.yaml, _self_]
model:
  path: Qwen/Qwen2.5-32B-Instruct
rollout:
  tensor_parallel: 4
trainer:  # weights, gradients and Adam take about 37 GB of each NPU
  tensor_parallel: 8
  pipeline_parallel: 2
  recompute: true
cluster:
  devices: 16
  address: auto
run:
  dir: ../../runs/qwen2.5-32b
