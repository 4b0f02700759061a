# What the methods here share: a shorter quickstart. `script/run_methods.py` runs them all.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: ../../examples/calculator/train.jsonl
  eval: ../../examples/calculator/test.jsonl
agent:
  path: ../../examples/calculator/agent.py:solve
rollout:
  max_new_tokens: 20
trainer:
  lr: 2e-5
run:
  steps: 6
