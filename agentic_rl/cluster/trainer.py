"""The trainer's actors, one for each rank, and their models as the driver sees them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from agentic_rl.cluster.actor import Team
from agentic_rl.core.batch import Batch
from agentic_rl.core.model import Loss, Pass
from agentic_rl.devices.rendezvous import Rendezvous
from agentic_rl.trainers.megatron.process import start_megatron
from agentic_rl.trainers.settings import TrainerSettings
from agentic_rl.weights.buckets import in_buckets
from agentic_rl.weights.parcels import Parcel
from agentic_rl.weights.transports import Transport


class TrainerActor:
    """Holds this rank's part of one model for each role."""

    def start(
        self, folder: Path, settings: TrainerSettings, rank: int, rendezvous: Rendezvous
    ) -> None:
        compute, adam = settings.compute, settings.adam
        start_megatron(compute.device, compute.parallelism, rank, rendezvous)
        from agentic_rl.trainers.megatron.model import MegatronModel
        from agentic_rl.trainers.megatron.trainer import MegatronTrainer

        self._settings, self._rank = settings, rank
        self._models: dict[str, MegatronModel] = {"policy": MegatronTrainer(folder, compute, adam)}
        if settings.with_reference:
            self._models["reference"] = MegatronModel(folder, compute)
        if settings.with_critic:
            self._models["critic"] = MegatronTrainer(folder, compute, adam, critic=True)

    def use(self, role: str, method: str, *args: Any) -> Any:
        return getattr(self._models[role], method)(*args)

    def offload(self, what: Literal["optimizer", "everything"]) -> None:
        """Take it off the device, if the run offloads. Cached memory is given up in any case."""
        for role, model in self._models.items() if self._settings.offload else ():
            model.offload(keep_weights=what == "optimizer" and role == "policy")
        self._settings.compute.device.release_cached_memory()

    def restore(self) -> None:
        for model in self._models.values():
            model.restore()

    def connect(self, transport: Transport) -> None:
        self._outlet = transport.outlet(self._rank)

    def begin_sending(self, bucket_bytes: int) -> None:
        self._buckets = in_buckets(self._models["policy"].weights(), bucket_bytes)

    def send_bucket(self) -> Parcel | None:
        """None once all is sent, and from a rank that only helps to gather."""
        bucket = next(self._buckets, None)
        if self._outlet and not bucket:
            self._outlet.release()
        return Parcel.send(bucket, self._outlet) if self._outlet and bucket else None


@dataclass(frozen=True)
class RemoteModel:
    ranks: Team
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
        answers = await self.ranks.call("use", self.role, method, *args)
        return answers[0]  # all ranks give the same
