# DAPO-Math-17k. It needs bubblewrap on every node.
model:
  path: Qwen/Qwen3-4B-Instruct-2507
data:
  train: open-r1/DAPO-Math-17k-Processed:en:train
agent:
  path: agent.py:solve
  timeout_s: 1800
algorithm:
  clip_high: 0.28
  updates_per_batch: 4
rollout:
  tasks_per_step: 64
  group_size: 8
  max_new_tokens: 1024
  max_context_tokens: 8192
run:
  dir: ../../runs/retool
  steps: 200
