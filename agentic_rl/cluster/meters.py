"""Asking the first sampler and the first trainer rank what they did, and for a trace of it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal

from agentic_rl.cluster.actor import Actor, WorkerGroup
from agentic_rl.cluster.sampler import SamplerActor
from agentic_rl.cluster.sampler_supervisor import SamplerSupervisor
from agentic_rl.cluster.trainer import TrainerActor
from agentic_rl.core.loop import Meters, Metrics
from agentic_rl.errors import ProcessDiedError
from agentic_rl.loop.config import RunConfig


@dataclass
class ClusterMeters(Meters):
    """Each is traced in its own phase, as an NPU serves one process's profiler at a time."""

    trainer: WorkerGroup
    supervisor: SamplerSupervisor
    devices: int
    run: RunConfig
    _readings: Metrics = field(default_factory=dict, init=False)

    @asynccontextmanager
    async def during(self, phase: Literal["rollout", "train"], step: int) -> AsyncIterator[None]:
        traces = self.run.dir / "traces" if step == self.run.profile_step else None
        if phase == "train":
            await self.trainer.actors[0].call(TrainerActor.start_meter, traces)
            yield
            self._readings |= await self.trainer.actors[0].call(TrainerActor.stop_meter)
            return
        # Whoever needs a dead sampler next reports its death, and replaces it.
        with suppress(ProcessDiedError):
            await self._first_sampler.call(SamplerActor.start_meter, traces)
        yield
        with suppress(ProcessDiedError):
            self._readings |= await self._first_sampler.call(SamplerActor.stop_meter)

    def read(self, step: Metrics) -> Metrics:
        tokens_per_s = step["tokens/total"] / step["time/step"]
        readings, self._readings = self._readings, {}
        return readings | {"speed/tokens_per_device_s": tokens_per_s / self.devices}

    @property
    def _first_sampler(self) -> Actor:
        return self.supervisor.samplers.replicas.actors[0]
