"""Finding the agent that `agent.path` names."""

import difflib
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from agentic_rl.agents.function import Agent
from agentic_rl.agents.outsiders import BlockingAgent, CommandAgent
from agentic_rl.agents.plugin.api import BaseEngineWrapper
from agentic_rl.core.agent_path import split_agent_path
from agentic_rl.core.errors import UserError


def load_agent(path: str) -> Agent | type[BaseEngineWrapper]:
    """`path` is `file.py:name`, `module:name`, a file that holds one plugin class, or a program."""
    source, name = split_agent_path(path)
    if not name and not source.endswith(".py"):
        return _program(Path(source).absolute())
    module = _import(source)
    if not name:
        return _only_plugin(module, source)
    if not hasattr(module, name):
        close = difflib.get_close_matches(name, vars(module), n=1)
        hint = f"; did you mean {close[0]}?" if close else ""
        raise UserError(f"agent.path: {source} defines no {name}{hint}")
    agent = getattr(module, name)
    if _is_plugin(agent) or _takes_task_and_chat(agent):
        return as_agent(agent)
    raise UserError(
        f"agent.path: {name} in {source} must be `async def {name}(task, chat)`, or a subclass "
        "of BaseEngineWrapper that defines generate_agent_trajectories_async"
    )


def as_agent(agent: Any) -> Agent | type[BaseEngineWrapper]:
    is_async = any(map(inspect.iscoroutinefunction, (agent, agent.__call__)))
    return agent if is_async or isinstance(agent, type) else BlockingAgent(agent)


def _program(file: Path) -> CommandAgent:
    if not file.is_file() or not os.access(file, os.X_OK):
        raise UserError(f"agent.path: {file} is not Python, and cannot be run; see `chmod +x`")
    return CommandAgent(file)


def _import(source: str) -> ModuleType:
    try:
        if source.endswith(".py"):
            return _run_file(Path(source).absolute())
        _search_last(Path.cwd())
        return importlib.import_module(source)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if f.filename != __file__ and "importlib" not in f.filename]
        lines = traceback.format_list(own) + traceback.format_exception_only(error)
        raise UserError(
            f"agent.path: importing {source} failed:\n{''.join(lines)}".strip()
        ) from error


def _search_last(folder: Path) -> None:
    """The agent can import its neighbours, and none of them shadows an installed package."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _run_file(file: Path) -> ModuleType:
    _search_last(file.parent)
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


def _only_plugin(module: ModuleType, source: str) -> type[BaseEngineWrapper]:
    plugins: set[type[BaseEngineWrapper]] = set(filter(_is_plugin, vars(module).values()))
    if len(plugins) != 1:
        raise UserError(
            f"agent.path: {source} has {len(plugins)} BaseEngineWrapper subclasses; "
            f"name the agent, as in {source}:solve"
        )
    return plugins.pop()


def _is_plugin(value: object) -> bool:
    if not isinstance(value, type) or inspect.isabstract(value):
        return False
    return BaseEngineWrapper in value.__mro__


def _takes_task_and_chat(value: Any) -> bool:
    if not callable(value):
        return False
    try:
        inspect.signature(value).bind("task", "chat")
    except TypeError:
        return False
    return not isinstance(value, type)
