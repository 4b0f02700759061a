# Swinging a pendulum up, by PPO, in 98,304 simulator steps.
env: {id: Pendulum-v1, count: 16, decisions_per_step: 128}
policy: {kind: mlp, log_std: 0.0}
algorithm: {name: ppo, gamma: 0.97, gae_lambda: 0.9, entropy_coef: 0.01, reward_scale: 0.05, minibatch_size: 128}
trainer: {lr: 2.0e-3, lr_schedule: linear}
run: {steps: 48, eval_every: 8}
