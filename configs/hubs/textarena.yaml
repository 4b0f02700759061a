# A TextArena game. It needs: pip install '.[textarena]'
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
hub:
  name: textarena
  env: GuessTheNumber-v0
  options: {max_number: 100, max_turns: 2}
  eval_tasks: 20  # of the 100 games that there are
rollout:
  tasks_per_step: 4
  group_size: 8
  max_new_tokens: 8
trainer:
  lr: 2e-5
run:
  dir: ../../runs/textarena
  steps: 12
  eval_every: 6
  save_every: 6
