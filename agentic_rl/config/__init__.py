"""Composing and validating a run's configuration."""
