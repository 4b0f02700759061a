defaults: [base, _self_]
algorithm:
  name: sft
data:
  train: ../../examples/calculator/demonstrations.jsonl
rollout:
  tasks_per_step: 12
