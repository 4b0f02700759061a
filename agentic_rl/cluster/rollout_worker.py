"""The rollout workers' actor."""

import asyncio
import os
from dataclasses import dataclass, field
from pathlib import Path

from agentic_rl.agent_runners import PolicySettings, load_agent, make_runner
from agentic_rl.agents.config import AgentConfig
from agentic_rl.agents.crash_log import CrashLog, CrashReport, recover
from agentic_rl.cluster.monitor import join_run
from agentic_rl.core.episode import Group
from agentic_rl.core.rollout import GroupRequest
from agentic_rl.core.sampling import Sample, Sampler, SampleRequest
from agentic_rl.gateway.config import GatewayConfig
from agentic_rl.gateway.episodes import with_gateway
from agentic_rl.runtime import heartbeat
from agentic_rl.runtime.gc_freeze import heavy_imports
from agentic_rl.runtime.redaction import redact_console
from agentic_rl.samplers.config import RolloutConfig


@dataclass(frozen=True)
class WorkerSettings:
    agent: AgentConfig  # with its path as the nodes see it
    rollout: RolloutConfig
    gateway: GatewayConfig
    policy: PolicySettings
    # They come in a call, as Ray's dashboard and logs show the variables of a runtime_env.
    variables: dict[str, str] = field(default_factory=dict, repr=False)


class RolloutWorker:
    async def start(self, folder: Path, settings: WorkerSettings) -> CrashReport:
        """Returns what the last worker in this place left behind."""
        join_run()
        os.environ.update(settings.variables)
        redact_console()
        file = Path(f"{os.environ[heartbeat.FILE_VARIABLE]}.box")
        crash = recover(file)
        with heavy_imports():
            policy = settings.policy.open(folder, self)
        # On a thread, as the agent's module may run an event loop of its own when imported.
        agent = await asyncio.to_thread(load_agent, settings.agent.path)
        agent = with_gateway(agent, settings.gateway)
        crash_log = CrashLog(file, settings.agent.timeout_s)
        self._runner = make_runner(agent, policy, settings.agent, settings.rollout, crash_log)
        crash_log.watch()
        # Episodes have their own time limit, and the crash log ends a blocked loop.
        heartbeat.beat_while(lambda: True)
        return crash

    async def run(self, requests: list[GroupRequest], samplers: Sampler) -> list[Group]:
        self._samplers = samplers
        return await self._runner.run(requests)

    async def sample(self, request: SampleRequest) -> Sample:
        """From the newest samplers, as dead ones are replaced."""
        return await self._samplers.sample(request)
