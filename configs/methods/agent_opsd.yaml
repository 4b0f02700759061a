defaults: [base, _self_]
algorithm:
  name: agent_opsd
distillation:
  hint: Put the whole sum in <calc>, then copy the result.
