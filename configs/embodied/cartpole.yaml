# Balancing a pole with two discrete actions, by PPO, in 81,920 simulator steps.
env: {id: CartPole-v1, count: 16, decisions_per_step: 64}
policy: {kind: mlp}
algorithm: {name: ppo, reward_scale: 0.1}
trainer: {lr: 1.0e-3, lr_schedule: linear}
run: {steps: 80}
