"""The trainer on megatron-core."""
