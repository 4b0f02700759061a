defaults: [base, _self_]
algorithm:
  name: dr_grpo
