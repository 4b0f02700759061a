model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  vision: true
  image_options: {do_image_splitting: false}
data:
  train: ../../examples/geometry/train.jsonl
  eval: ../../examples/geometry/test.jsonl
agent:
  path: ../../examples/geometry/agent.py:solve_drawn
rollout:
  tasks_per_step: 3
  group_size: 6
  max_new_tokens: 6
trainer:
  backend: hf
  lr: 1e-5
run:
  steps: 6
