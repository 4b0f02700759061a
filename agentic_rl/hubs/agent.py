"""The agent of a job that has a `hub` section."""

from collections.abc import AsyncIterator
from typing import Any

from agentic_rl.agents.chat import Chat
from agentic_rl.agents.config import AgentConfig
from agentic_rl.core.episode import Task
from agentic_rl.hubs.config import SETUP, HubConfig
from agentic_rl.hubs.registry import Environments, opened
from agentic_rl.hubs.tasks import IS_HELD_OUT


def with_hub(agent: AgentConfig, hub: HubConfig) -> AgentConfig:
    """Returns the `agent` section with the set-up that opens the hub, if there is one."""
    update = {"setup": SETUP, "options": agent.options | {"hub": hub}}
    return agent.model_copy(update=update) if hub.name else agent


async def open_environments(hub: HubConfig) -> AsyncIterator[dict[str, Environments]]:
    async with opened(hub) as environments:
        yield {"environments": environments}


async def solve(task: Task, chat: Chat, environments: Environments) -> Any:
    own = environments.held_out if task.pop(IS_HELD_OUT, False) else environments.train
    return await own.solve(task, chat)
