# AgentSDK's seven keys. docs/agentsdk.md has the commands that make these files.
tokenizer_name_or_path: runs/model
data_path: runs/data
load_params_path: runs/mcore
save_params_path: runs/trained
train_iters: 8
agent_name: calculator
agent_engine_wrapper_path: plugin.py
