# First, with the games on storage that every node sees:
#   pip install alfworld && alfworld-download
#   python examples/alfworld/make_tasks.py ~/.cache/alfworld/json_2.1.1
model:
  path: Qwen/Qwen3-4B-Instruct-2507
data:
  train: games/train.jsonl
  eval: games/test.jsonl
agent:
  path: agent.py:solve
  timeout_s: 1800
rollout:
  tasks_per_step: 16
  group_size: 8
  max_new_tokens: 64
  max_context_tokens: 12000
  workers: 16  # a game's step holds its worker's lock
run:
  dir: ../../runs/alfworld
  steps: 150
