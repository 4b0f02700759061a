# One model plays both seats of Nim, and is scored by its win rate against a random player.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.jsonl
  eval: test.jsonl
agent:
  path: agent.py:play
roles:
  played_by: {first: policy, second: policy}  # listed, as a game can end before `second` moves
algorithm:
  entropy_coef: 0.05
rollout:
  tasks_per_step: 8
  group_size: 8
  max_new_tokens: 4
  eval_temperature: 1.0
trainer:
  lr: 2e-5
run:
  dir: ../../runs/self_play
  steps: 20
  eval_every: 10
  save_every: 20
