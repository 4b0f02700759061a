"""Loading what a config names as `file.py:name` or `module:name`."""

import difflib
import functools
import importlib
import importlib.util
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from agentic_rl.errors import UserError

_Base = TypeVar("_Base")
Modules = dict[Path, ModuleType]
_NAMED = re.compile(r"(.*\.py|[^\W\d][\w.]*):(\w+)", re.DOTALL)


def split_agent_path(path: str) -> tuple[str, str]:
    """The file or module, and the agent's name in it, which a lone file leaves empty."""
    named = _NAMED.fullmatch(path)
    return (named[1], named[2]) if named else (path, "")


def is_in_a_file(path: str) -> bool:
    source, name = split_agent_path(path)
    return not name or source.endswith(".py")


def load_named(path: str, key: str, loaded: Modules | None = None) -> Any:
    source, name = split_agent_path(path)
    module = load_module(source, key, loaded)
    if not hasattr(module, name):
        close = difflib.get_close_matches(name, vars(module), n=1)
        hint = f"; did you mean {close[0]}?" if close else ""
        raise UserError(f"{key}: {source} defines no {name}{hint}")
    return getattr(module, name)


def load_function(path: str, key: str, loaded: Modules | None = None) -> Any:
    if not callable(found := load_named(path, key, loaded)):
        raise UserError(f"{key}: {path} is not a function")
    return found


@functools.cache
def load_class(path: str, key: str, base: type[_Base]) -> type[_Base]:
    """Returns the subclass of `base` that a key names. Its file runs once in a process."""
    found = load_named(path, key)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(f"{key}: {path} must be a subclass of agentic_rl.{base.__name__}")
    if missing := getattr(found, "__abstractmethods__", None):
        raise UserError(f"{key}: {path} must define {', '.join(sorted(missing))}")
    return found


def load_module(source: str, key: str, loaded: Modules | None = None) -> ModuleType:
    """A file runs anew, unless it is among those `loaded`, to which it is added."""
    try:
        if source.endswith(".py"):
            file, loaded = Path(source).absolute(), {} if loaded is None else loaded
            return loaded.get(file) or loaded.setdefault(file, _run_file(file))
        _search_last(Path.cwd())
        return importlib.import_module(source)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if f.filename != __file__ and "importlib" not in f.filename]
        lines = traceback.format_list(own) + traceback.format_exception_only(error)
        raise UserError(f"{key}: importing {source} failed:\n{''.join(lines)}".strip()) from error


def _search_last(folder: Path) -> None:
    """The user's file can import its neighbours, and none of them shadows an installed package."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _run_file(file: Path) -> ModuleType:
    _search_last(file.parent)
    _search_last(Path.cwd())  # as AgentSDK's examples import each other from there
    name = file.stem
    taken = importlib.util.find_spec(name) if name.isidentifier() else None
    if not taken or taken.origin != str(file):
        name = f"agentic_rl_agent_{name}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec
    assert spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
