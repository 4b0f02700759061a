"""Environments from verifiers, OpenEnv, reasoning-gym and TextArena, run from a config alone."""
