# Pushing a cube on ManiSkill's CPU back end, by PPO, in 20,000 simulator steps.
# It needs: pip install mani_skill==3.0.1, and a Vulkan driver even for states. With no GPU:
#   micromamba create -p ~/lavapipe -c conda-forge mesa-lavapipe
#   export VK_ICD_FILENAMES=~/lavapipe/share/vulkan/icd.d/lvp_icd.x86_64.json
# Leave MUJOCO_GL unset, or the system's graphics libraries may load first and break that driver.
env:
  path: mani_skill.vector.wrappers.gymnasium:ManiSkillVectorEnv
  batched: true
  options:
    env: PushCube-v1
    obs_mode: state
    control_mode: pd_joint_delta_pos
    sim_backend: cpu
    render_backend: cpu
    ignore_terminations: true  # or a success would end the dense rewards, and so be avoided
  count: 2
  workers: 2  # as many as `count`, since the CPU back end cannot batch environments
  decisions_per_step: 500
policy: {kind: mlp, hidden: [128, 128]}
algorithm: {name: ppo, gamma: 0.8, gae_lambda: 0.9, minibatch_size: 125}
trainer: {lr: 1.0e-3}
run: {steps: 20, eval_every: 20}
