"""Playing a hub's environments with a scripted model. The modules here run in the hubs' Pythons."""

import asyncio
from pathlib import Path

from agentic_rl.hubs.agent import solve
from agentic_rl.hubs.config import HELD_OUT, TRAIN, HubConfig
from agentic_rl.hubs.registry import opened
from agentic_rl.hubs.tasks import hub_tasks
from agentic_rl.testing import ScriptedModel

FOLDER = Path(__file__).parent


def hub(name, env, **keys):
    return HubConfig(name=name, env=env, **{"train_tasks": 6, "eval_tasks": 3} | keys)


def both_sets(config):
    return list(hub_tasks(config, TRAIN)), list(hub_tasks(config, HELD_OUT))


async def episode(environments, task, replies):
    model = replies if isinstance(replies, ScriptedModel) else ScriptedModel(replies)
    return await model.run(solve, task, timeout_s=300, options={"environments": environments})


def play(config, *plays):
    """An episode for each task with its replies, all at once."""

    async def run():
        async with opened(config) as environments:
            return await asyncio.gather(*(episode(environments, *each) for each in plays))

    return asyncio.run(run())


def said_to(episode):
    return [m["content"] for m in episode.messages if m["role"] in ("user", "tool")]
