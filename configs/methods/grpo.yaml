defaults: [base, _self_]
algorithm:
  name: grpo
