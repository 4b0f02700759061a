"""Supervised fine-tuning on the conversations in a data set."""
