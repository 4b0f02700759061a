"""The forms of `agent.path`: `file.py:name`, `module:name`, a plugin's `file.py`, or a program."""

import re

_NAMED = re.compile(r"(.*\.py|[^\W\d][\w.]*):(\w+)", re.DOTALL)


def split_agent_path(path: str) -> tuple[str, str]:
    """The file or module, and the agent's name in it, which a lone file leaves empty."""
    named = _NAMED.fullmatch(path)
    return (named[1], named[2]) if named else (path, "")


def is_in_a_file(path: str) -> bool:
    source, name = split_agent_path(path)
    return not name or source.endswith(".py")
