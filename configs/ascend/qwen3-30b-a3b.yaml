# The 7B job with a mixture of experts, sized for two nodes of 8 NPUs of 64 GB. It has not run on
# them. For one node of 16: cluster.address=null
defaults: [qwen2.5-7b.yaml, _self_]
model:
  path: Qwen/Qwen3-30B-A3B
  chat_template_kwargs: {enable_thinking: false}
rollout:
  tensor_parallel: 4
trainer:  # weights, gradients and Adam take about 38 GB of each NPU
  tensor_parallel: 1
  pipeline_parallel: 2
  expert_parallel: 8
  recompute: true
cluster:
  devices: 16
  address: auto
run:
  dir: ../../runs/qwen3-30b-a3b
