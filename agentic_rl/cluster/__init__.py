"""The only part that knows Ray: actors, and who holds device memory."""
