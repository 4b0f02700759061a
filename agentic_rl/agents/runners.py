"""One way to run either kind of agent."""

from dataclasses import dataclass

from agentic_rl.agents.black_box import BlackBox
from agentic_rl.agents.dialogue import Speaker
from agentic_rl.agents.function import Agent, FunctionRunner
from agentic_rl.agents.plugin.api import BaseEngineWrapper
from agentic_rl.agents.plugin.runner import PluginRunner, PluginSettings
from agentic_rl.agents.policy import Policy


@dataclass(frozen=True)
class RunnerSettings:
    timeout_s: float
    max_episodes: int
    plugin: PluginSettings


def make_runner(
    agent: Agent | type[BaseEngineWrapper],
    policy: Speaker,
    settings: RunnerSettings,
    black_box: BlackBox | None = None,
) -> FunctionRunner | PluginRunner:
    if isinstance(agent, type):
        assert isinstance(policy, Policy)
        return PluginRunner(agent, policy, settings.timeout_s, settings.plugin)
    return FunctionRunner(agent, policy, settings.timeout_s, settings.max_episodes, black_box)
