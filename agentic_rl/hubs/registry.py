"""Opening the environments that the `hub` section names."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

from agentic_rl.hubs.config import HubConfig
from agentic_rl.hubs.environment import Environment
from agentic_rl.hubs.openenv import OpenEnv
from agentic_rl.hubs.reasoning_gym import ReasoningGym
from agentic_rl.hubs.textarena import TextArena
from agentic_rl.hubs.verifiers import Verifiers

_HUBS: dict[str | None, type[Environment]] = {
    "verifiers": Verifiers,
    "openenv": OpenEnv,
    "reasoning_gym": ReasoningGym,
    "textarena": TextArena,
}


class Environments(NamedTuple):
    train: Environment
    held_out: Environment  # the same one, unless `hub.eval_options` changes it


@asynccontextmanager
async def opened(config: HubConfig) -> AsyncIterator[Environments]:
    found = []
    async with AsyncExitStack() as stack:
        for own in (config, config.for_held_out()) if config.eval_options else (config,):
            found.append(environment := _HUBS[config.name](own))
            stack.push_async_callback(environment.close)
            await environment.open()
        yield Environments(found[0], found[-1])
