defaults: [base, _self_]
algorithm:
  name: gspo
  updates_per_batch: 2
trainer:
  lr: 1e-5
