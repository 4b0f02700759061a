# Questions about made-up ships, with a BM25 index in the worker.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.jsonl
  eval: test.jsonl
agent:
  path: agent.py:solve_offline
rollout:
  tasks_per_step: 4
  group_size: 8
  max_new_tokens: 20
trainer:
  lr: 2e-5
run:
  dir: ../../runs/search_r1_cpu
  steps: 10
