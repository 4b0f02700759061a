"""The rollout workers' actor, and their pool as the driver sees it."""

import asyncio
import itertools
from dataclasses import dataclass
from pathlib import Path

from transformers import AutoTokenizer

from agentic_rl.agents.function import FunctionRunner
from agentic_rl.agents.loading import load_agent
from agentic_rl.agents.plugin.runner import PluginRunner, PluginSettings
from agentic_rl.agents.policy import Policy
from agentic_rl.agents.text import TextCodec
from agentic_rl.cluster.actor import Actor
from agentic_rl.core.episode import Group
from agentic_rl.core.rollout import GroupRequest
from agentic_rl.core.sampling import Sampler
from agentic_rl.weights.architecture import end_token_ids


@dataclass(frozen=True)
class WorkerSettings:
    agent_path: str
    timeout_s: float
    max_episodes: int
    context_tokens: int
    vocabulary_size: int
    plugin: PluginSettings


class RolloutActor:
    async def start(self, folder: Path, sampler: Sampler, settings: WorkerSettings) -> None:
        tokenizer = AutoTokenizer.from_pretrained(folder)
        codec = TextCodec(tokenizer, end_token_ids(folder, tokenizer.eos_token_id))
        policy = Policy(sampler, codec, settings.context_tokens, settings.vocabulary_size)
        # On a thread, as the agent's module may run an event loop of its own when imported.
        agent = await asyncio.to_thread(load_agent, settings.agent_path)
        self._runner = (
            PluginRunner(agent, policy, settings.timeout_s, settings.plugin)
            if isinstance(agent, type)
            else FunctionRunner(agent, policy, settings.timeout_s, settings.max_episodes)
        )

    async def run(self, requests: list[GroupRequest]) -> list[Group]:
        return await self._runner.run(requests)


class RolloutPool:
    def __init__(self, workers: list[Actor], *, whole_batches: bool) -> None:
        """`whole_batches` is for plugins. Otherwise each group goes to the next worker in turn."""
        self._workers = itertools.cycle(workers)
        self._whole_batches = whole_batches

    def start(self, requests: list[GroupRequest]) -> list[asyncio.Future[Group]]:
        futures: list[asyncio.Future[Group]] = []
        for share in [requests] if self._whole_batches else [[request] for request in requests]:
            groups = asyncio.create_task(next(self._workers).call("run", share))
            futures += (asyncio.create_task(_item(groups, index)) for index in range(len(share)))
        return futures


async def _item(groups: asyncio.Future[list[Group]], index: int) -> Group:
    return (await groups)[index]
