defaults: [opsd, _self_]
algorithm:
  loss: jsd
