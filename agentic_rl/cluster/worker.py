"""The rollout workers' actor."""

import asyncio
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from agentic_rl.agents.black_box import BlackBox, Wreck, recover
from agentic_rl.agents.loading import load_agent
from agentic_rl.agents.runners import RunnerSettings, make_runner
from agentic_rl.cluster.policy import PolicySettings
from agentic_rl.core.episode import Group
from agentic_rl.core.imports import heavy_imports
from agentic_rl.core.rollout import GroupRequest
from agentic_rl.core.sampling import Sample, Sampler, SampleRequest
from agentic_rl.gateway.answering import GatewaySettings
from agentic_rl.gateway.episodes import with_gateway


@dataclass(frozen=True)
class WorkerSettings:
    agent_path: str
    policy: PolicySettings
    gateway: GatewaySettings | None
    runner: RunnerSettings


class RolloutActor:
    async def start(self, folder: Path, settings: WorkerSettings, name: str) -> Wreck:
        """Returns what the last worker of this name left behind."""
        file = _logs_folder() / f"{name}.box"
        wreck = recover(file)
        with heavy_imports():
            policy = settings.policy.open(folder, self)
        # On a thread, as the agent's module may run an event loop of its own when imported.
        agent = await asyncio.to_thread(load_agent, settings.agent_path)
        agent = with_gateway(agent, settings.gateway)
        black_box = BlackBox(file, settings.runner.timeout_s)
        self._runner = make_runner(agent, policy, settings.runner, black_box)
        black_box.watch()
        return wreck

    async def run(self, requests: list[GroupRequest], samplers: Sampler) -> list[Group]:
        self._samplers = samplers
        return await self._runner.run(requests)

    async def sample(self, request: SampleRequest) -> Sample:
        """From the newest samplers, as dead ones are replaced."""
        return await self._samplers.sample(request)


def _logs_folder() -> Path:
    node: Any = ray._private.worker.global_worker.node
    return Path(node.get_logs_dir_path())
