# Questions about made-up ships, answered with SQLite queries.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train:
    - {path: train/lookups.jsonl, weight: 1}
    - {path: train/filters.jsonl, weight: 1}
  eval: {lookups: test/lookups.jsonl, filters: test/filters.jsonl}
agent:
  path: agent.py:solve
  setup: agent.py:open_database
  options: {script: ships.sql, max_queries: 2}
rollout:
  tasks_per_step: 4
  group_size: 8
  max_new_tokens: 24
trainer:
  lr: 2e-5
run:
  dir: ../../runs/sql_cpu
  steps: 16
  eval_every: 4
