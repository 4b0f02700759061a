"""Engines that turn a prompt's ids into sampled ids."""
