"""The networks that choose actions."""
