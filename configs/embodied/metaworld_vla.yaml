# SmolVLM on rendered frames: cloning, and then PPO. These sizes only show that it runs on a CPU.
# It needs: pip install metaworld==3.0.0, and MUJOCO_GL=egl on a machine with no display.
env:
  path: metaworld_env.py:MetaWorld
  options: {task: reach-v3, pixels: 64, instruction: reach the red ball}
  max_episode_steps: 64
  count: 2
  decisions_per_step: 8
  eval_episodes: 2
  video: true
policy: {kind: vla, model: HuggingFaceTB/SmolVLM-256M-Instruct, actions: flow, image_size: 64, chunk: 8}
demonstrations: {path: metaworld_env.py:expert, episodes: 2, cloning_steps: 1, updates_per_step: 10}
algorithm: {name: ppo, reward_scale: 0.01, minibatch_size: 8, epochs_per_batch: 1}
trainer: {lr: 1.0e-5, critic_lr: 1.0e-3}
run: {steps: 3}
