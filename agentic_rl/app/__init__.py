"""What the commands do. `build.py` assembles a training run."""
