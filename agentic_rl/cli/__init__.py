"""The command line, and the wiring of a run from its config."""
