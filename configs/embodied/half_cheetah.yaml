# Running in MuJoCo, by PPO, in 102,400 simulator steps. It needs: pip install 'gymnasium[mujoco]'
env: {id: HalfCheetah-v5, count: 16, workers: 2, decisions_per_step: 128, eval_episodes: 6}
policy: {kind: mlp}
algorithm: {name: ppo, gamma: 0.98, reward_scale: 0.1}
trainer: {lr: 1.0e-3, lr_schedule: linear}
run: {steps: 50, eval_every: 25, save_every: 25}
