# Natural Questions, as FlashRAG packs it. Start Search-R1's retriever first, and put its URL
# in RETRIEVER_URL unless it is http://127.0.0.1:8000/retrieve.
model:
  path: Qwen/Qwen3-4B-Instruct-2507
data:
  train: RUC-NLPIR/FlashRAG_datasets:nq:train
  eval: RUC-NLPIR/FlashRAG_datasets:nq:test
  max_eval_tasks: 512
agent:
  path: agent.py:solve
rollout:
  tasks_per_step: 64
  group_size: 8
  max_new_tokens: 512
  max_context_tokens: 8192
run:
  dir: ../../runs/search_r1
  steps: 200
  eval_every: 20
