# Sums from reasoning-gym. It needs: pip install '.[reasoning-gym]'
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
hub:
  name: reasoning_gym
  env: chain_sum
  options: {min_terms: 2, max_terms: 2, min_digits: 1, max_digits: 2}
  system_prompt: Reply with only the number.  # the usual one asks for long reasoning
rollout:
  tasks_per_step: 4
  group_size: 8
  max_new_tokens: 12
trainer:
  lr: 2e-5
run:
  dir: ../../runs/reasoning_gym
  steps: 12
  eval_every: 6
  save_every: 6
