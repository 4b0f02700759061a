# Swinging a pendulum up, by SAC, in 10,000 simulator steps.
env: {id: Pendulum-v1, count: 4, decisions_per_step: 25}
policy: {kind: mlp, hidden: [64, 64], normalize: false}
algorithm: {name: sac, warmup_steps: 5, gamma: 0.98, tau: 0.01}
trainer: {lr: 2.0e-3, max_grad_norm: null}
run: {steps: 100}
