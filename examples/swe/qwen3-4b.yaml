# Put your own repositories in `data`, as these are too easy. It needs bubblewrap on every node.
model:
  path: Qwen/Qwen3-4B-Instruct-2507
data:
  train: train.jsonl
  eval: test.jsonl
agent:
  path: agent.py:solve
rollout:
  tasks_per_step: 16
  group_size: 8
  max_new_tokens: 1024
  max_context_tokens: 16384
run:
  dir: ../../runs/swe
  steps: 50
