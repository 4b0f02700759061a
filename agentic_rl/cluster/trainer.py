"""The trainer's actor, and its models as the driver sees them."""

from collections.abc import Iterator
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


class TrainerActor:
    """Holds one model for each role."""

    def start(
        self, folder: Path, compute: ComputeSettings, adam: AdamSettings, with_reference: bool
    ) -> None:
        start_megatron(compute.device)
        from agentic_rl.trainers.megatron.model import MegatronModel
        from agentic_rl.trainers.megatron.trainer import MegatronTrainer

        self._device = compute.device
        self._models: dict[str, MegatronModel] = {"policy": MegatronTrainer(folder, compute, adam)}
        if with_reference:
            self._models["reference"] = MegatronModel(folder, compute)

    def use(self, role: str, method: str, *args: Any) -> Any:
        return getattr(self._models[role], method)(*args)

    def release_memory(self) -> None:
        self._device.release_cached_memory()

    def begin_sending(self) -> None:
        weights = self._models["policy"].weights()
        self._buckets: Iterator[dict[str, Tensor]] = in_buckets(weights, _BUCKET_BYTES)

    def next_bucket(self) -> dict[str, HostTensor]:
        """Empty once all is sent. Ray puts the bytes in shared memory."""
        return {name: HostTensor.of(tensor) for name, tensor in next(self._buckets, {}).items()}


@dataclass(frozen=True)
class RemoteModel:
    trainer: Actor
    role: str

    async def score(self, batch: Batch) -> Pass:
        return await self._use("score", batch)

    async def forward_backward(self, batch: Batch, loss: Loss) -> Pass:
        return await self._use("forward_backward", batch, loss)

    async def step(self, lr: float) -> float:
        return float(await self._use("step", lr))

    async def save(self, folder: Path) -> None:
        await self._use("save", folder)

    async def load(self, folder: Path) -> None:
        await self._use("load", folder)

    async def export(self, folder: Path) -> None:
        await self._use("export", folder)

    async def _use(self, method: str, *args: Any) -> Any:
        return await self.trainer.call("use", self.role, method, *args)
