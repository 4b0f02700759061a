"""`agentic_rl plan`: the memory that a job needs on a cluster, and the layout that suits it."""
