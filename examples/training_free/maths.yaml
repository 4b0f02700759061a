# agentic_rl --config-path examples/training_free/maths.yaml --model deepseek data.train=TASKS
# Three passes over 100 tasks. maths.py:by_agent adds tools.
data:
  train: ???
agent:
  path: maths.py:by_prompt
  timeout_s: 1800
algorithm:
  name: training_free_grpo
library:
  domain: maths
rollout:
  tasks_per_step: 50
  group_size: 5
  temperature: 0.7
run:
  dir: ../../runs/training_free_maths
  steps: 6
  eval_every: 2
