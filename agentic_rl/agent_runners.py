"""Loading the agent that `agent.path` names, and choosing the runner for its kind."""

import inspect
import os
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from agentic_rl.agents.crash_log import CrashLog
from agentic_rl.agents.dialogue import ChatModel
from agentic_rl.agents.external import BlockingAgent, CommandAgent, keep_episodes_local
from agentic_rl.agents.function import Agent, FunctionRunner
from agentic_rl.agents.images import Vision
from agentic_rl.agents.policy import Policy
from agentic_rl.agents.text import TextCodec
from agentic_rl.compat.agentsdk.api import BaseEngineWrapper
from agentic_rl.compat.agentsdk.runner import PluginRunner, PluginSettings
from agentic_rl.core.sampling import Sampler
from agentic_rl.errors import UserError
from agentic_rl.runtime.load_object import load_module, load_named, split_agent_path
from agentic_rl.weights.images import ImageProcessor
from agentic_rl.weights.tokenizer import read_tokenizer, read_turn_ends


def load_agent(path: str) -> Agent | type[BaseEngineWrapper]:
    """`path` is `file.py:name`, `module:name`, a file that holds one plugin class, or a program."""
    keep_episodes_local()  # before the agent's module makes a client
    source, name = split_agent_path(path)
    if not name and not source.endswith(".py"):
        return _program(Path(source).absolute())
    if not name:
        return _only_plugin(load_module(source, "agent.path"), source)
    agent = load_named(path, "agent.path")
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


@dataclass(frozen=True)
class RunnerSettings:
    timeout_s: float
    max_episodes: int
    plugin: PluginSettings


def make_runner(
    agent: Agent | type[BaseEngineWrapper],
    policy: ChatModel,
    settings: RunnerSettings,
    crash_log: CrashLog | None = None,
) -> FunctionRunner | PluginRunner:
    if isinstance(agent, type):
        assert isinstance(policy, Policy)
        return PluginRunner(agent, policy, settings.timeout_s, settings.plugin)
    return FunctionRunner(agent, policy, settings.timeout_s, settings.max_episodes, crash_log)


@dataclass(frozen=True)
class PolicySettings:
    context_tokens: int
    vocabulary_size: int
    template_kwargs: dict[str, Any]
    tool_format: str
    image_options: dict[str, Any] | None = None  # None takes no images
    chat_template: str | None = None  # None keeps the folder's own

    def open(self, folder: Path, sampler: Sampler) -> Policy:
        codec, options = self.codec(folder), self.image_options
        vision = None if options is None else Vision(ImageProcessor(folder), options)
        return Policy(
            sampler, codec, self.context_tokens, self.vocabulary_size, self.tool_format, vision
        )

    def codec(self, folder: Path) -> TextCodec:
        tokenizer = read_tokenizer(folder, self.chat_template)
        ends = read_turn_ends(folder, tokenizer, self.template_kwargs).ids
        return TextCodec(tokenizer, ends, self.template_kwargs)
