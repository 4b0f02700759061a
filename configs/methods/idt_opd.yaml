# The two teachers take turns, as stages repeat until run.steps.
defaults: [sar_opd, _self_]
curriculum:
  stages:
    - {steps: 1, teacher: calculator}
    - {steps: 1, teacher: base, data: ../../examples/calculator/other_questions.jsonl}
