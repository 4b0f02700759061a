"""The trainer's actors, one for each rank, and their models as the driver sees them."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ray import cloudpickle

from agentic_rl.cluster.actor import Team
from agentic_rl.core.batch import Batch
from agentic_rl.core.model import Loss, Pass
from agentic_rl.devices.rendezvous import Rendezvous
from agentic_rl.trainers.roles import load_roles
from agentic_rl.trainers.settings import TrainerSettings
from agentic_rl.weights.buckets import in_buckets
from agentic_rl.weights.parcels import Parcel
from agentic_rl.weights.transports import Transport


class TrainerActor:
    """Holds this rank's part of one model for each role."""

    def start(
        self, folder: Path, settings: TrainerSettings, rank: int, rendezvous: Rendezvous
    ) -> None:
        self._settings, self._rank = settings, rank
        self._models = load_roles(folder, settings, rank, rendezvous)

    def use(self, role: str, method: str, *args: Any) -> Any:
        return getattr(self._models[role], method)(*args)

    def forward_backward(self, role: str, batch: Batch, loss: Loss[Any]) -> Pass[Any]:
        """A teacher's distributions are too large to pass through the driver."""
        rows = batch.teacher_rows
        teacher = self._models["reference"].predict(Batch(rows, batch.columns)) if rows else None
        return self._models[role].forward_backward(batch, loss, teacher)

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
        return (await self.ranks.call("forward_backward", self.role, batch, loss))[0]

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


def send_by_value(code: Any) -> None:
    """A user's loss runs on the trainer's ranks, which cannot import the file that it is in."""
    module = sys.modules.get(getattr(code, "__module__", ""))
    if module and module.__name__.partition(".")[0] not in ("agentic_rl", "torch", "builtins"):
        cloudpickle.register_pickle_by_value(module)
