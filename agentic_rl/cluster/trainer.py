"""The trainer's actors, one for each rank, and their models as the driver sees them."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from agentic_rl.cluster.actor import Actor
from agentic_rl.core.batch import Batch
from agentic_rl.core.model import Loss, Pass
from agentic_rl.trainers.megatron.process import start_megatron
from agentic_rl.trainers.settings import AdamSettings, ComputeSettings
from agentic_rl.weights.buckets import HostTensor, in_buckets

_BUCKET_BYTES = 64 * 2**20


@dataclass(frozen=True)
class TrainerSettings:
    compute: ComputeSettings
    adam: AdamSettings
    with_reference: bool
    with_critic: bool


class TrainerActor:
    """Holds this rank's part of one model for each role."""

    def start(self, folder: Path, settings: TrainerSettings, rank: int, rendezvous: Path) -> None:
        compute, adam = settings.compute, settings.adam
        start_megatron(compute.device, compute.parallelism, rank, rendezvous)
        from agentic_rl.trainers.megatron.model import MegatronModel
        from agentic_rl.trainers.megatron.trainer import MegatronTrainer

        self._device = compute.device
        self._models: dict[str, MegatronModel] = {"policy": MegatronTrainer(folder, compute, adam)}
        if settings.with_reference:
            self._models["reference"] = MegatronModel(folder, compute)
        if settings.with_critic:
            self._models["critic"] = MegatronTrainer(folder, compute, adam, critic=True)

    def use(self, role: str, method: str, *args: Any) -> Any:
        return getattr(self._models[role], method)(*args)

    def release_memory(self) -> None:
        self._device.release_cached_memory()

    def begin_sending(self) -> None:
        self._buckets = in_buckets(self._models["policy"].weights(), _BUCKET_BYTES)

    def next_bucket(self) -> dict[str, HostTensor]:
        """Empty once all is sent. Ray puts the bytes in shared memory."""
        return {name: HostTensor.of(tensor) for name, tensor in next(self._buckets, {}).items()}


@dataclass(frozen=True)
class TrainerRanks:
    actors: list[Actor]

    async def call(self, method: str, *args: Any) -> Any:
        """On every rank; they all give the same answer."""
        answers = await asyncio.gather(*(actor.call(method, *args) for actor in self.actors))
        return answers[0]

    async def weight_buckets(self) -> AsyncIterator[dict[str, Tensor]]:
        first, *others = self.actors
        await self.call("begin_sending")
        # Their one call lasts while they feed the first rank, a tensor at a time.
        feeding = asyncio.gather(*(actor.call("next_bucket") for actor in others))
        while bucket := await first.call("next_bucket"):
            yield {name: tensor.view() for name, tensor in bucket.items()}
        await feeding


@dataclass(frozen=True)
class RemoteModel:
    ranks: TrainerRanks
    role: str

    async def score(self, batch: Batch) -> Pass[Any]:
        return await self._use("score", batch)

    async def forward_backward(self, batch: Batch, loss: Loss[Any]) -> Pass[Any]:
        return await self._use("forward_backward", batch, loss)

    async def step(self, lr: float) -> float:
        return await self._use("step", lr)

    async def save(self, folder: Path) -> None:
        await self._use("save", folder)

    async def load(self, folder: Path) -> None:
        await self._use("load", folder)

    async def export(self, folder: Path) -> None:
        await self._use("export", folder)

    async def _use(self, method: str, *args: Any) -> Any:
        return await self.ranks.call("use", self.role, method, *args)
