# The GSM8K job, with PPO and a critic in place of GRPO.
defaults:
  - gsm8k
  - _self_
algorithm:
  name: ppo
critic:
  warmup_steps: 5
run:
  dir: ../runs/gsm8k_ppo
