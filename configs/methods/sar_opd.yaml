# Learn a skill from its teacher, then recover the rest from the starting model.
defaults: [opd, _self_]
distillation:
  teachers: {base: HuggingFaceTB/SmolLM2-135M-Instruct}
curriculum:
  stages:
    - {steps: 4, teacher: calculator}
    - {steps: 2, teacher: base, data: ../../examples/calculator/other_questions.jsonl, lr: 2.5e-6}
