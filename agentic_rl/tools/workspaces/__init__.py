"""A shell and files that last an episode, under bubblewrap or in a container."""
