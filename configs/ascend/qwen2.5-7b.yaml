# GRPO on GSM8K (OpenAI, MIT licence), sized for 8 NPUs of 64 GB. It has not run on them.
model:
  path: Qwen/Qwen2.5-7B-Instruct
data:
  train: openai/gsm8k:main:train
  eval: openai/gsm8k:main:test
agent:
  path: ../../examples/gsm8k/agent.py:solve
rollout:
  tasks_per_step: 64
  group_size: 8
  max_new_tokens: 2048
  max_context_tokens: 4096
  workers: 4
trainer:  # weights, gradients and Adam take about 34 GB of each NPU
  lr: 1e-6
  warmup_steps: 5
  tensor_parallel: 2
cluster:
  device: npu
  devices: 8
run:
  dir: ../../runs/qwen2.5-7b
  steps: 200
  eval_every: 20
  save_every: 20
