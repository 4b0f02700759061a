"""Training-Free GRPO: groups are compared in words, and the lessons kept (arXiv 2510.08191)."""
