# A 135M-parameter model learns to use a calculator, in minutes on a CPU.
# Paths are relative to this file. Any key can also be set on the command line: trainer.lr=1e-5
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub name, or a folder
data:
  train: train.jsonl  # each line is a task, which the agent gets as a dict
  eval: test.jsonl  # held out, and scored before, during and after training
agent:
  path: agent.py:solve  # runs one episode, and returns its reward
rollout:
  tasks_per_step: 4
  group_size: 8  # episodes of each task; the model moves toward the better ones
  max_new_tokens: 20  # of each reply; raise it if your agent's are longer
trainer:
  lr: 2e-5
run:
  dir: runs/first  # the same command resumes it; choose another for a new run
  steps: 12
  eval_every: 6
  save_every: 6
