# The checker is a second model, with its own weights, checkpoint and export.
defaults: [cpu, _self_]
roles:
  models:
    checker: {path: HuggingFaceTB/SmolLM2-135M-Instruct, train: true}
  played_by: {solver: policy}
run:
  dir: ../../runs/checker_two_models
