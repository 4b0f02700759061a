# Questions about made-up ships, with a BM25 index in the worker.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.jsonl
  eval: test.jsonl
agent:
  path: agent.py:solve_offline
rollout:
  tasks_per_step: 8
  group_size: 4
  max_new_tokens: 20
trainer:
  lr: 5e-6  # at 2e-5 the model settles on one kind of answer, and stops trying the other
run:
  dir: ../../runs/search_r1_cpu
  steps: 12
