# NEVER RUN: this is only LIBERO's wiring, written from its source, and nothing in it is tuned.
# The only reward is 1 for a success, which an untrained policy will hardly find. So give it an
# expert to clone first (demonstrations.path), or a trained policy of your own (policy.path).
# It needs: pip install hf-libero
env:
  path: libero_env.py:Libero
  options: {suite: libero_spatial, task: 0, pixels: 256}
  max_episode_steps: 600
  count: 8
  workers: 4
  decisions_per_step: 120
  video: true
policy: {kind: vla, model: HuggingFaceTB/SmolVLM-256M-Instruct, actions: flow, chunk: 5}
algorithm: {name: ppo, reward_level: chunk, minibatch_size: 120, epochs_per_batch: 4}
trainer: {lr: 5.0e-6, critic_lr: 1.0e-4}
run: {steps: 100}
