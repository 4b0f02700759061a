"""From task files to tasks, and the order in which a run meets them."""
