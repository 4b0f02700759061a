defaults: [base, _self_]
algorithm:
  name: ppo
critic:
  updates_per_batch: 2
  epochs_per_batch: 1
