"""Loading what the `agent` section names, and making its runner."""

import asyncio
import copy
import inspect
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from agentic_rl.agents.arguments import Keywords, require_taken
from agentic_rl.agents.chat import Chat
from agentic_rl.agents.config import AgentConfig
from agentic_rl.agents.crash_log import CrashLog
from agentic_rl.agents.dialogue import ChatModel
from agentic_rl.agents.episode_roles import OtherModels
from agentic_rl.agents.external import BlockingAgent, CommandAgent, keep_episodes_local
from agentic_rl.agents.function import Agent, FunctionRunner
from agentic_rl.agents.group_reward import GroupGrader, GroupReward
from agentic_rl.agents.outcome import failure_from
from agentic_rl.agents.policy import Policy
from agentic_rl.agents.roles_config import RolesConfig
from agentic_rl.compat.agentsdk.api import BaseEngineWrapper
from agentic_rl.compat.agentsdk.runner import PluginRunner
from agentic_rl.compat.verl.agent import ARGUMENTS, ScoreAgent, is_score_function
from agentic_rl.compat.verl.score_processes import ScoreProcesses
from agentic_rl.core.episode import Group, Task
from agentic_rl.core.loop import GroupRequest
from agentic_rl.errors import UserError
from agentic_rl.gateway.config import GatewayConfig
from agentic_rl.gateway.episodes import with_gateway
from agentic_rl.runtime.load_object import (
    Modules,
    load_function,
    load_module,
    load_named,
    split_agent_path,
)
from agentic_rl.runtime.log import logger
from agentic_rl.samplers.config import RolloutConfig


def load_agent(path: str, loaded: Modules | None = None) -> Agent | type[BaseEngineWrapper]:
    """`path` is `file.py:name`, `module:name`, a file that holds one plugin class, or a program."""
    keep_episodes_local()  # before the agent's module makes a client
    source, name = split_agent_path(path)
    if not name and not source.endswith(".py"):
        return _program(Path(source).absolute())
    if not name:
        return _only_plugin(load_module(source, "agent.path", loaded), source)
    agent = load_named(path, "agent.path", loaded)
    if is_score_function(agent):
        return ScoreAgent(agent, ScoreProcesses(path))
    if _is_plugin(agent) or _takes_two(agent):
        return as_agent(agent)
    raise UserError(
        f"agent.path: {name} in {source} must be `async def {name}(task, chat)`, or a subclass "
        "of BaseEngineWrapper that defines generate_agent_trajectories_async"
    )


def as_agent(agent: Any) -> Agent | type[BaseEngineWrapper]:
    return agent if _is_async(agent) or isinstance(agent, type) else BlockingAgent(agent)


def _is_async(function: Any) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, function.__call__)))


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


def _takes_two(value: Any) -> bool:
    if not callable(value):
        return False
    try:
        inspect.signature(value).bind_partial("task", "chat")
    except TypeError:
        return False
    return not isinstance(value, type)


def make_runner(
    agent: Agent | type[BaseEngineWrapper],
    policy: ChatModel,
    keys: AgentConfig,
    rollout: RolloutConfig,
    crash_log: CrashLog | None = None,
    others: OtherModels | None = None,
) -> FunctionRunner | PluginRunner:
    if isinstance(agent, type):
        assert isinstance(policy, Policy)
        return PluginRunner(agent, policy, keys, rollout)
    most = rollout.max_episodes_per_worker
    return FunctionRunner(agent, policy, keys.timeout_s, most, crash_log, others)


@dataclass(frozen=True)
class AgentSettings:
    """What a process needs to load the agent."""

    config: AgentConfig
    gateway: GatewayConfig
    prompt_column: str | None = "auto"
    has_reward_model: bool = False
    roles: RolesConfig = field(default_factory=RolesConfig)


@dataclass(frozen=True)
class Runner:
    """Runs groups of episodes, and gives each group to the graders in turn."""

    episodes: FunctionRunner | PluginRunner
    graders: Sequence[GroupGrader] = ()

    async def run(self, requests: list[GroupRequest]) -> list[Group]:
        return await asyncio.gather(*map(self.grade, await self.episodes.run(requests)))

    async def grade(self, group: Group) -> Group:
        for grader in self.graders:
            group = await grader(group)
        return group


class UserAgent:
    """The user's agent with its set-up and its group reward, loaded and checked but not yet run."""

    def __init__(self, settings: AgentSettings) -> None:
        keys, loaded = settings.config, Modules()  # functions of one file share its globals
        self._settings, self._agent = settings, load_agent(keys.path, loaded)
        self.is_plugin = isinstance(self._agent, type)
        if isinstance(self._agent, BlockingAgent | CommandAgent) and not settings.gateway.enabled:
            raise UserError(
                f"agent.path: {keys.path} must be `async def solve(task, chat)`, or else "
                "call the model over HTTP, which needs gateway.enabled: true"
            )
        if settings.roles.listed and (self.is_plugin or isinstance(self._agent, ScoreAgent)):
            raise UserError(
                f"roles: {keys.path} cannot name a role; that takes `async def solve(task, chat)`, "
                "or a program"
            )
        if isinstance(self._agent, ScoreAgent) and settings.prompt_column not in (None, "auto"):
            self._agent = replace(self._agent, prompt_column=str(settings.prompt_column))
        self._setup = keys.setup and _load_setup(keys.setup, loaded)
        self._rank: Any = keys.group_reward and _load_group_reward(keys.group_reward, loaded)
        self._takers = [_keywords_of(self._agent)]
        self._takers += [Keywords.of("agent.group_reward", self._rank, 2)] if self._rank else []
        of_setup = [Keywords.of("agent.setup", self._setup)] if self._setup else []
        require_taken("agent.options", keys.options, self._takers + of_setup)
        for taker in of_setup or self._takers:  # the others may get what they need from a set-up
            taker.among(keys.options)

    @asynccontextmanager
    async def running(
        self,
        policy: ChatModel,
        rollout: RolloutConfig,
        crash_log: CrashLog | None = None,
        others: Mapping[str, ChatModel] | None = None,
    ) -> AsyncIterator[Runner]:
        """Yields a runner, between the set-up and the tear-down. `others` are `roles.models`."""
        keys, models = self._settings.config, OtherModels(self._settings.roles, others or {})
        async with self._resources() as resources:
            require_taken("agent.setup", resources, self._takers)
            own, *of_rank = (taker.among(keys.options | resources) for taker in self._takers)
            agent = self._agent if self.is_plugin else partial(self._solve, own, set(resources))
            agent = with_gateway(agent, self._settings.gateway)
            keys = keys.model_copy(update={"options": own})
            episodes = make_runner(agent, policy, keys, rollout, crash_log, models)
            ranks = (partial(self._rank, **arguments) for arguments in of_rank)
            roles = models.config.listed
            yield Runner(episodes, [GroupReward(rank, keys.timeout_s, roles) for rank in ranks])

    async def _solve(self, values: dict[str, Any], shared: set[str], task: Task, chat: Chat) -> Any:
        """Options are copied, like the task, so that no episode changes another's."""
        own = {k: v if k in shared else copy.deepcopy(v) for k, v in values.items()}
        agent: Any = self._agent
        reward = await agent(task, chat, **own)
        is_graded_later = self._rank or self._settings.has_reward_model
        return 0.0 if reward is None and is_graded_later else reward

    @asynccontextmanager
    async def _resources(self) -> AsyncIterator[dict[str, Any]]:
        """The tear-down runs however the work ends, and its failure does not undo that work."""
        if not self._setup:
            yield {}
            return
        options = Keywords.of("agent.setup", self._setup).among(self._settings.config.options)
        try:
            manager = self._setup(**copy.deepcopy(options))
            resources = await manager.__aenter__()
        except Exception as error:
            raise UserError(f"agent.setup failed:\n{failure_from(error).detail}") from error
        try:
            if not isinstance(resources, dict | None):
                raise UserError(
                    "agent.setup must yield nothing, or a dict of keyword arguments for the "
                    f"agent, not {resources!r:.80}"
                )
            yield resources or {}
        finally:
            try:
                await manager.__aexit__(None, None, None)
            except Exception as error:
                logger.warning(f"agent.setup's tear-down failed:\n{failure_from(error).detail}")


def _load_setup(path: str, loaded: Modules) -> Any:
    setup = load_function(path, "agent.setup", loaded)
    if not inspect.isasyncgenfunction(inspect.unwrap(setup)):
        raise UserError(f"agent.setup: {path} must be an `async def` that has one `yield`")
    return asynccontextmanager(setup) if inspect.isasyncgenfunction(setup) else setup


def _load_group_reward(path: str, loaded: Modules) -> Any:
    rank = load_function(path, "agent.group_reward", loaded)
    if not (_is_async(rank) and _takes_two(rank)):
        raise UserError(f"agent.group_reward: {path} must be `async def rank(task, episodes)`")
    return rank


def _keywords_of(agent: Any) -> Keywords:
    if isinstance(agent, type):
        return Keywords.of(
            "agent.path", agent, given=inspect.signature(BaseEngineWrapper).parameters
        )
    if isinstance(agent, ScoreAgent):
        return Keywords.of("agent.path", agent.function, given=ARGUMENTS)
    return Keywords.of(
        "agent.path", agent.function if isinstance(agent, BlockingAgent) else agent, 2
    )
