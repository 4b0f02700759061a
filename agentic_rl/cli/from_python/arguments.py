"""From Python's values to what the command takes."""

import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from agentic_rl.cli.flags import is_override
from agentic_rl.core.errors import UserError


def as_source(config: object) -> Path | str:
    """A file, or the text of one."""
    if isinstance(config, str | os.PathLike):
        return Path(config)
    if not isinstance(config, Mapping):
        raise UserError(f"config should be a path or a mapping, not {config!r}")
    return json.dumps(config, ensure_ascii=False, default=_plain)


def as_overrides(overrides: Sequence[object], agent: Callable[..., Any] | None) -> list[str]:
    for word in overrides:
        if not isinstance(word, str) or not is_override(word):
            raise UserError(f'an override is one string, such as "trainer.lr=1e-5", not {word!r}')
    return [*map(str, overrides), *([] if agent is None else [f"agent.path={_path_of(agent)}"])]


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence):
        return list(value)
    if callable(value):
        raise UserError(f"config: name {value!r} as file.py:name; an agent can also be `agent=`")
    if hasattr(value, "tolist"):  # numpy's numbers
        return value.tolist()
    raise UserError(f"config: {value!r} is not a value that YAML can hold")


def _path_of(agent: Callable[..., Any]) -> str:
    """Every worker imports the agent for itself."""
    name, module = getattr(agent, "__name__", ""), sys.modules.get(getattr(agent, "__module__", ""))
    if not module or getattr(module, name, None) is not agent:
        raise UserError(f"agent: {agent!r} is not a function or class at the top level of a file")
    if not Path(file := getattr(module, "__file__", None) or "").is_file():
        raise UserError(
            f"agent: {name} is in no file, so the run's workers cannot import it; "
            "put it in one (in a notebook, with %%writefile agent.py) and import it from there"
        )
    if module.__spec__ and module.__spec__.parent:  # it may have relative imports
        return f"{module.__spec__.name}:{name}"
    return f"{file}:{name}"
