# agentic_rl --config-path examples/training_free/web.yaml --model deepseek data.train=TASKS
# Three passes over 100 tasks. web.py:by_agent adds tools.
data:
  train: ???
agent:
  path: web.py:by_prompt
  timeout_s: 1800
algorithm:
  name: training_free_grpo
library:
  domain: web
  max_words: 64
  max_edits: 3
rollout:
  tasks_per_step: 50
  group_size: 3
  temperature: 0.7
run:
  dir: ../../runs/training_free_web
  steps: 6
  eval_every: 2
