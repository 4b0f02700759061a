defaults: [base, _self_]
algorithm:
  name: reinforce_pp_baseline
