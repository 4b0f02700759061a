# GSM8K (OpenAI, MIT licence).
model:
  path: Qwen/Qwen3-4B-Instruct-2507
data:
  train: openai/gsm8k:main:train
  eval: openai/gsm8k:main:test
agent:
  path: agent.py:solve
gateway:
  enabled: true
rollout:
  tasks_per_step: 32
  group_size: 8
  max_new_tokens: 512
  max_context_tokens: 8192
run:
  dir: ../../runs/harness
  steps: 100
