# One model is both the solver and the checker.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.jsonl
  eval: test.jsonl
agent:
  path: agent.py:solve
rollout:
  tasks_per_step: 4
  group_size: 8
  max_new_tokens: 16
trainer:
  lr: 2e-5
run:
  dir: ../../runs/checker
  steps: 12
  eval_every: 6
