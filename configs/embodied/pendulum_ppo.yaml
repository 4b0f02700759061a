# Swinging a pendulum up, by PPO, in 98,304 simulator steps.
env: {id: Pendulum-v1, count: 16, decisions_per_step: 128}
policy: {kind: mlp}
algorithm: {name: ppo, gamma: 0.95, reward_scale: 0.1, minibatch_size: 128}
trainer: {lr: 2.0e-3, lr_schedule: linear}
run: {steps: 48, eval_every: 4}
