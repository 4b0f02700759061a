# An OpenEnv server, which each rollout worker starts. It needs: script/install.sh openenv
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
hub:
  name: openenv
  env: countdown_server:app  # or the URL of a running one, without the folder
  folder: ../../examples/hubs
  options: {highest: 200}
  eval_tasks: 40
rollout:
  tasks_per_step: 4
  group_size: 8
  max_new_tokens: 16
trainer:
  lr: 2e-5
run:
  dir: ../../runs/openenv
  steps: 12
  eval_every: 6
  save_every: 6
