"""Sending metrics to experiment trackers, each from a process of its own."""
