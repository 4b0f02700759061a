# A CNN policy on rendered frames, by RLPD from ten expert episodes, in 6,400 simulator steps.
# It needs: pip install metaworld==3.0.0, and MUJOCO_GL=egl on a machine with no display.
env:
  path: metaworld_env.py:MetaWorld
  options: {task: reach-v3, pixels: 48}
  max_episode_steps: 80
  count: 4
  decisions_per_step: 20
policy: {kind: cnn, chunk: 2}
demonstrations: {path: metaworld_env.py:expert, episodes: 10}
algorithm:
  name: rlpd
  gamma: 0.95
  reward_scale: 0.1
  initial_alpha: 0.05
  tau: 0.02
  minibatch_size: 64
  warmup_steps: 3
  replay_size: 50000  # the default would hold gigabytes of frames
trainer: {lr: 1.0e-3, max_grad_norm: null}
run: {steps: 40, eval_every: 40}
