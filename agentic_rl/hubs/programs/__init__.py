"""What runs in a hub's own interpreter, which has none of our dependencies."""
