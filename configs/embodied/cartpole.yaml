# Balancing a pole with two discrete actions, by PPO, in 61,440 simulator steps.
env: {id: CartPole-v1, count: 16, decisions_per_step: 64}
policy: {kind: mlp}
algorithm: {name: ppo, gamma: 0.98, gae_lambda: 0.8, reward_scale: 0.1}
trainer: {lr: 1.0e-3, lr_schedule: linear}
run: {steps: 60}
