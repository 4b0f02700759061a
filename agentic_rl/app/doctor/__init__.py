"""`agentic_rl doctor`: what is installed, and whether it computes correctly."""
