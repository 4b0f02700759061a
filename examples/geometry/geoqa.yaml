# Give data.train=FILE: the rows of hz2475/geoQA whose original_split is train, as Parquet.
# Qwen's processor needs torchvision.
model:
  path: Qwen/Qwen3.5-4B
  vision: true
  chat_template_kwargs: {enable_thinking: false}
data:
  train: ???
agent:
  path: agent.py:solve
  timeout_s: 3600
algorithm:
  divide_by_std: false
rollout:
  tasks_per_step: 8
  max_new_tokens: 1024
trainer:
  backend: hf
  lora_rank: 32
  lr: 4e-5
run:
  dir: ../../runs/geoqa
  steps: 100
