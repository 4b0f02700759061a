"""`agentic_rl.train`: the training command, called from Python."""
