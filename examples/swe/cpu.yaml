# Small repositories with one wrong operator each. It needs bubblewrap.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.jsonl
  eval: test.jsonl
agent:
  path: agent.py:solve
  options: {max_turns: 3}
rollout:
  tasks_per_step: 4
  group_size: 8
  max_new_tokens: 28
trainer:
  lr: 2e-5
run:
  dir: ../../runs/swe_cpu
  steps: 10
