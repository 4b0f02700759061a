"""Megatron's checkpoint of one `.pt` file a rank, as MindSpeed's tools read and write it."""
