"""Composing and validating a run's configuration."""


def is_override(word: str) -> bool:
    """Whether a word of the command line sets or removes a key. Asked before hydra is loaded."""
    return "=" in word or word.startswith("~")
