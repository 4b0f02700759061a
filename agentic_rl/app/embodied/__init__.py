"""What the commands do for a job that has `env` and `policy`."""
