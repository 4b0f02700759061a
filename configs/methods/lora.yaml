defaults: [base, _self_]
algorithm:
  kl_coef: 0.001
trainer:
  backend: hf
  lora_rank: 16
  lr: 2e-4
