defaults: [base, _self_]
algorithm:
  name: opd
distillation:
  teachers: {calculator: ../../runs/quickstart/export}  # run the quickstart first
