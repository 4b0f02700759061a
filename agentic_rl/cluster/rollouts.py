"""The rollout workers' actor, and their pool as the driver sees it."""

import asyncio
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from agentic_rl.agents.function import FunctionRunner
from agentic_rl.agents.loading import load_agent
from agentic_rl.agents.plugin.runner import PluginRunner, PluginSettings
from agentic_rl.agents.policy import Policy
from agentic_rl.agents.text import TextCodec
from agentic_rl.cluster.actor import Actor
from agentic_rl.core.episode import Group
from agentic_rl.core.errors import UserError
from agentic_rl.core.rollout import GroupRequest
from agentic_rl.core.sampling import Sampler
from agentic_rl.weights.architecture import end_token_ids

_PING_EVERY_S = 5.0


@dataclass(frozen=True)
class WorkerSettings:
    agent_path: str
    timeout_s: float
    max_episodes: int
    context_tokens: int
    vocabulary_size: int
    template_kwargs: dict[str, Any]
    plugin: PluginSettings


class RolloutActor:
    async def start(self, folder: Path, sampler: Sampler, settings: WorkerSettings) -> None:
        tokenizer = AutoTokenizer.from_pretrained(folder)
        codec = TextCodec(
            tokenizer, end_token_ids(folder, tokenizer.eos_token_id), settings.template_kwargs
        )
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

    async def ping(self) -> None:
        """Answers only if the agent lets the event loop turn."""


class RolloutPool:
    def __init__(self, workers: list[Actor], timeout_s: float, *, whole_batches: bool) -> None:
        """`whole_batches` is for plugins. Otherwise each group goes to the next worker in turn."""
        self._workers = itertools.cycle(workers)
        self._timeout_s = timeout_s
        self._whole_batches = whole_batches

    def start(self, requests: list[GroupRequest]) -> list[asyncio.Future[Group]]:
        futures: list[asyncio.Future[Group]] = []
        for share in [requests] if self._whole_batches else [[request] for request in requests]:
            groups = asyncio.create_task(self._run(next(self._workers), share))
            futures += (asyncio.create_task(_item(groups, index)) for index in range(len(share)))
        return futures

    async def _run(self, worker: Actor, requests: list[GroupRequest]) -> list[Group]:
        """A worker times its own episodes, which it cannot do while an agent blocks it."""
        groups = asyncio.create_task(worker.call("run", requests))
        try:
            while not (await asyncio.wait([groups], timeout=_PING_EVERY_S))[0]:
                await asyncio.wait_for(worker.call("ping"), max(self._timeout_s, _PING_EVERY_S))
            return groups.result()
        except asyncio.TimeoutError:
            raise UserError(
                "the agent has blocked its worker for longer than agent.timeout_s. Await slow "
                "calls, or run them through asyncio.to_thread"
            ) from None
        finally:
            groups.cancel()


async def _item(groups: asyncio.Future[list[Group]], index: int) -> Group:
    return (await groups)[index]
