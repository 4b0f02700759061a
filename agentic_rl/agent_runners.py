"""Loading the agent that `agent.path` names, and making its runner and its model."""

import inspect
import os
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from agentic_rl.agents.config import AgentConfig
from agentic_rl.agents.crash_log import CrashLog
from agentic_rl.agents.dialogue import ChatModel
from agentic_rl.agents.external import BlockingAgent, CommandAgent, keep_episodes_local
from agentic_rl.agents.function import Agent, FunctionRunner
from agentic_rl.agents.images import Vision
from agentic_rl.agents.policy import Policy
from agentic_rl.agents.text import TextCodec
from agentic_rl.compat.agentsdk.api import BaseEngineWrapper
from agentic_rl.compat.agentsdk.runner import PluginRunner
from agentic_rl.core.chat_template import TemplateChoice
from agentic_rl.core.sampling import Sampler
from agentic_rl.errors import UserError
from agentic_rl.models.config import ModelConfig
from agentic_rl.runtime.load_object import load_module, load_named, split_agent_path
from agentic_rl.samplers.config import RolloutConfig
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


def make_runner(
    agent: Agent | type[BaseEngineWrapper],
    policy: ChatModel,
    keys: AgentConfig,
    rollout: RolloutConfig,
    crash_log: CrashLog | None = None,
) -> FunctionRunner | PluginRunner:
    if isinstance(agent, type):
        assert isinstance(policy, Policy)
        return PluginRunner(agent, policy, keys, rollout)
    return FunctionRunner(agent, policy, keys.timeout_s, rollout.max_episodes_per_worker, crash_log)


@dataclass(frozen=True)
class PolicySettings:
    """What a process needs to make a `Policy` of a sampler."""

    config: ModelConfig
    context_tokens: int
    vocabulary_size: int
    template: TemplateChoice

    def open(self, folder: Path, sampler: Sampler) -> Policy:
        keys, options = self.config, self.template.kwargs
        tokenizer = read_tokenizer(folder, self.template.text)
        codec = TextCodec(tokenizer, read_turn_ends(folder, tokenizer, options).ids, options)
        vision = Vision(ImageProcessor(folder), keys.image_options) if keys.vision else None
        return Policy(
            sampler, codec, self.context_tokens, self.vocabulary_size, keys.tool_format, vision
        )
