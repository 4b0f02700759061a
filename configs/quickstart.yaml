# A 135M-parameter model learns to use a calculator, in minutes on a CPU.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: ../examples/calculator/train.jsonl
  eval: ../examples/calculator/test.jsonl
agent:
  path: ../examples/calculator/agent.py:solve
rollout:
  tasks_per_step: 4
  group_size: 8
  max_new_tokens: 20
trainer:
  lr: 2e-5
run:
  dir: ../runs/quickstart
  steps: 12
  eval_every: 6
  save_every: 6
