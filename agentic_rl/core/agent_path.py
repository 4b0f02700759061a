"""The forms of `agent.path`: `file.py:name`, `module:name`, or just `file.py`."""


def split_agent_path(path: str) -> tuple[str, str]:
    """The file or module, and the agent's name in it, which a lone file leaves empty."""
    source, _, name = (path, "", "") if path.endswith(".py") else path.rpartition(":")
    return source, name
