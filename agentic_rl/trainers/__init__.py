"""Models that score tokens and learn."""
