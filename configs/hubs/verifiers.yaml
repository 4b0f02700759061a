# A verifiers taskset. It needs: script/install.sh verifiers
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
hub:
  name: verifiers
  env: sort_words  # or the id of an installed one, without the folder
  folder: ../../examples/hubs
  options:
    taskset: {words: 3}
  eval_tasks: 40
rollout:
  tasks_per_step: 4
  group_size: 8
  max_new_tokens: 16
trainer:
  lr: 2e-5
run:
  dir: ../../runs/verifiers
  steps: 12
  eval_every: 6
  save_every: 6
