# Arithmetic with Python in a sandbox. It needs bubblewrap.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: ../calculator/train.jsonl
  eval: ../calculator/test.jsonl
agent:
  path: agent.py:solve
rollout:
  tasks_per_step: 4
  group_size: 8
  max_new_tokens: 24
trainer:
  lr: 2e-5
run:
  dir: ../../runs/retool_cpu
  steps: 10
