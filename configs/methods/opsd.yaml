defaults: [base, _self_]
algorithm:
  name: opsd
distillation:
  hint: Use <calc> first. The answer is {answer}.
rollout:
  tasks_per_step: 12
  group_size: 1
