# A flow policy is cloned from three expert episodes, and then trained by PPO with Flow-SDE.
# For Flow-Noise, add policy.flow_method=noise. It needs: pip install metaworld==3.0.0
env:
  path: metaworld_env.py:MetaWorld
  options: {task: reach-v3}
  max_episode_steps: 80
  count: 8
  decisions_per_step: 60
  eval_episodes: 40
policy: {kind: flow, hidden: [128, 128], chunk: 4}
demonstrations: {path: metaworld_env.py:expert, episodes: 3, cloning_steps: 10, updates_per_step: 100}
algorithm: {name: ppo, gamma: 0.95, gae_lambda: 0.8, reward_scale: 0.01, minibatch_size: 120, warmup_steps: 2}
trainer: {lr: 3.0e-4, critic_lr: 2.0e-3}
run: {steps: 90}
