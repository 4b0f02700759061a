"""The training loop and what happens around each step."""
