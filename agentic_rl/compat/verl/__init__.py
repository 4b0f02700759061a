"""verl's keys, rows and reward functions."""
