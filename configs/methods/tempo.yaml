model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: ../../examples/tempo/train.jsonl
  eval: ../../examples/tempo/test.jsonl
agent:
  path: ../../examples/tempo/agent.py:solve
algorithm:
  name: tempo
tempo:
  segment_turns: 2
  critic_tokens: 20
  warmup_steps: 1
rollout:
  group_size: 4
  max_new_tokens: 4
trainer:
  lr: 2e-5
run:
  steps: 6
