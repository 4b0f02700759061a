"""Asking the first sampler and the first trainer rank what they did, and for a trace of it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from agentic_rl.cluster.actor import WorkerGroup
from agentic_rl.cluster.sampler import ROLE
from agentic_rl.cluster.sampler_supervisor import SamplerSupervisor
from agentic_rl.core.loop import Meters, Metrics
from agentic_rl.errors import ProcessDiedError


@dataclass
class ClusterMeters(Meters):
    """Each is traced in its own phase, as an NPU serves one process's profiler at a time."""

    trainer: WorkerGroup
    supervisor: SamplerSupervisor
    devices: int
    traces: Path
    traced_step: int | None
    _readings: Metrics = field(default_factory=dict, init=False)

    @asynccontextmanager
    async def during(self, phase: Literal["rollout", "train"], step: int) -> AsyncIterator[None]:
        await self._ask(phase, "start_meter", self.traces if step == self.traced_step else None)
        yield
        self._readings |= await self._ask(phase, "stop_meter") or {}

    def read(self, tokens_per_s: float) -> Metrics:
        readings, self._readings = self._readings, {}
        return readings | {"speed/tokens_per_device_s": tokens_per_s / self.devices}

    async def _ask(self, phase: str, method: str, *args: object) -> Metrics | None:
        group = self.trainer if phase == "train" else self.supervisor.samplers.replicas
        try:
            return await group.actors[0].call(method, *args)
        except ProcessDiedError as death:
            if death.role != ROLE:
                raise
            return None  # whoever needs the samplers next reports this, and replaces them
