# Arithmetic, by a program that knows nothing of training.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: ../calculator/train.jsonl
  eval: ../calculator/test.jsonl
agent:
  path: agent.py:solve
gateway:
  enabled: true
rollout:
  tasks_per_step: 4
  group_size: 8
  max_new_tokens: 20
trainer:
  lr: 2e-5
run:
  dir: ../../runs/harness_cpu
  steps: 10
