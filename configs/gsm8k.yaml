# GRPO on GSM8K (OpenAI, MIT licence), graded by math-verify.
# For local files: data.train=train.jsonl data.eval=test.jsonl
model:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train: openai/gsm8k:main:train
  eval: openai/gsm8k:main:test
  max_eval_tasks: 128
agent:
  path: ../examples/gsm8k/agent.py:solve
  timeout_s: 1800  # enough for a CPU
rollout:
  tasks_per_step: 8
  group_size: 8
  max_new_tokens: 256
  temperature: 0.8
trainer:
  lr: 2e-6
  warmup_steps: 5
run:
  dir: ../runs/gsm8k
  steps: 200
  eval_every: 20
  save_every: 20
