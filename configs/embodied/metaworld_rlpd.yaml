# RLPD, from ten expert episodes. It needs: pip install metaworld==3.0.0
# For plain SAC beside it, add algorithm.name=sac demonstrations.path=null run.steps=120
env: {path: metaworld_env.py:MetaWorld, max_episode_steps: 80, count: 4, decisions_per_step: 20}
policy: {kind: mlp, hidden: [64, 64], chunk: 2}
demonstrations: {path: metaworld_env.py:expert, episodes: 10}
algorithm: {name: rlpd, gamma: 0.95, reward_scale: 0.1, initial_alpha: 0.05, tau: 0.02, minibatch_size: 128, warmup_steps: 3}
trainer: {lr: 1.0e-3, max_grad_norm: null}
run: {steps: 60, eval_every: 20}
