"""Model weights on disk and in transit."""
