"""`agentic_rl check`: all that can be known about a run without starting it."""
