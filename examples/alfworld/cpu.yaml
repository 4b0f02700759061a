# Generated TextWorld games. First: python examples/alfworld/make_tasks.py textworld
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: games/train.jsonl
  eval: games/test.jsonl
agent:
  path: agent.py:solve_briefly
rollout:
  tasks_per_step: 8
  group_size: 4
  max_new_tokens: 16
trainer:
  lr: 2e-5
run:
  dir: ../../runs/alfworld_cpu
  steps: 16
