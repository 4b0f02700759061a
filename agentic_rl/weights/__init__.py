"""Model weights on disk, under Megatron's names, and in transit."""
