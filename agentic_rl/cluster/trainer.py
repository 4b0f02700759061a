"""The trainer's actors, one for each rank, and their models as the driver sees them."""

import asyncio
import sys
import time
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from ray import cloudpickle
from torch import Tensor
from torch.nn.modules.module import register_module_forward_hook

from agentic_rl.batching.micro_batches import Sizing
from agentic_rl.batching.shares import Share, SharePass, assemble, split_for_dp
from agentic_rl.cluster.actor import MOST_DIRECT_CALLS, WorkerGroup
from agentic_rl.cluster.monitor import join_run
from agentic_rl.cluster.weight_sender import Link, WeightSender
from agentic_rl.core.batch import Batch
from agentic_rl.core.episode import POLICY
from agentic_rl.core.loop import Metrics
from agentic_rl.core.model import REFERENCE, Loss, Pass, PendingSave, StoredInBackground
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.core.routes import TokenRoutes
from agentic_rl.devices.rendezvous import Rendezvous
from agentic_rl.errors import UserError
from agentic_rl.runtime import heartbeat
from agentic_rl.runtime.files import writing
from agentic_rl.trainers.backend import RankTrainer, TrainerSettings, load_roles
from agentic_rl.trainers.flops import TrainerMeter
from agentic_rl.trainers.saving import Part, finish_save, read_reports
from agentic_rl.weights.transports import in_buckets

_BACKWARD_BEAT_S = 0.1  # of the forward pass, between two layers that beat in the backward one
_SAVE_POLL_S = 0.5


class TrainerActor:
    """Holds this rank's part of one model for each role."""

    def start(
        self, folder: Path, settings: TrainerSettings, rank: int, rendezvous: Rendezvous
    ) -> None:
        if join_run():
            register_module_forward_hook(LayerBeats())
        self._settings, self._rank = settings, rank
        self._device = settings.device
        self._models = load_roles(folder, settings, rank, rendezvous)
        self._meter = TrainerMeter(folder, settings)
        self._sizings: dict[str, Sizing] = {}
        self._saves: dict[str, Future[Part]] = {}
        self._senders: dict[str, WeightSender] = {}

    def device_bytes(self) -> int:
        return self._device.memory_bytes()

    def sizing(self, role: str) -> Sizing:
        """Measured once, as memory that a pass has freed may not count as free afterwards."""
        if role not in self._sizings:
            self._sizings[role] = self._models[role].sizing()
        return self._sizings[role]

    def run_pass(
        self, role: str, share: Share, loss: Loss[Any] | None, routes: TokenRoutes | None
    ) -> SharePass | None:
        """Runs a share forward and backward, or with no loss only scores it.

        `routes` are a separate argument, as each pipeline stage has its own.
        """
        if routes:
            share = replace(share, routes={self._settings.parallelism.stage(self._rank): routes})
        self._meter.count(role, share.batch_work, trains=bool(loss))
        teacher = None
        if loss and share.teachers_work:  # its distributions are too large to pass the driver
            teacher = self._models[REFERENCE]
            self._meter.count(REFERENCE, share.teachers_work, trains=False)
        with self._meter.busy.running():
            if loss:
                return self._trained(role).forward_backward(share, loss, teacher)
            return self._models[role].score(share)

    def step(self, role: str, lr: float, denominator: float) -> float:
        with self._meter.busy.running():
            return self._trained(role).step(lr, denominator)

    def begin_save(self, role: str, folder: Path) -> None:
        self._saves[role] = self._trained(role).begin_save(folder)

    def end_save(self, role: str) -> Part | OSError:
        """A failed write is returned, so that the driver waits for every rank before it tidies."""
        try:
            return self._saves[role].result()
        except OSError as error:
            return error

    def load(self, role: str, folder: Path) -> None:
        self._trained(role).load(folder)

    def export(self, role: str, folder: Path) -> None:
        self._trained(role).export(folder)

    def start_meter(self, traces: Path | None) -> None:
        self._meter.start(traces)

    def stop_meter(self) -> Metrics:
        return self._meter.stop()

    def offload(self, what: Literal["optimizer", "everything"]) -> None:
        """Take it off the device, if the run offloads. Cached memory is given up in any case."""
        if self._settings.offloads:
            for role, model in self._models.items():
                model.offload(keep_weights=what == "optimizer" and role == POLICY)
        self._device.release_cached_memory()

    def restore(self) -> None:
        for model in self._models.values():
            model.restore()

    def connect(self, links: list[Link], role: str) -> None:
        self._senders[role] = WeightSender(links, self._rank, self._settings.parallelism.ranks)

    def send_weights(self, bucket_bytes: int, role: str) -> None:
        self._senders[role].send(in_buckets(self._trained(role).weights(), bucket_bytes))

    def _trained(self, role: str) -> RankTrainer:
        if not isinstance(model := self._models[role], RankTrainer):
            raise UserError(f"the method trains its {role}, so `models` must give it trains=True")
        return model


@dataclass
class LayerBeats:
    """A forward hook for every module. One long row's micro-batch can itself take many minutes."""

    _next_s: float = 0.0

    def __call__(self, module: object, inputs: object, output: object) -> None:
        heartbeat.beat()
        if isinstance(output, Tensor) and output.grad_fn and time.monotonic() >= self._next_s:
            self._next_s = time.monotonic() + _BACKWARD_BEAT_S
            output.grad_fn.register_prehook(lambda _: heartbeat.beat())


@dataclass
class RemoteSave:
    """A save that the ranks are still writing.

    It reads the ranks' reports from files, as a call would wait behind the step under way.
    """

    ranks: WorkerGroup
    role: str
    folder: Path

    async def wait_quietly(self) -> None:
        while not await self._reports():
            await asyncio.sleep(_SAVE_POLL_S)

    async def _reports(self) -> list[Part | OSError] | None:
        return await asyncio.to_thread(read_reports, self.folder, len(self.ranks.actors))

    async def finish(self) -> None:
        """Idle ranks are called, so that the watchdog sees a write that hangs."""
        while not (ends := await self._reports()):
            if self.ranks.is_idle:
                ends = await self.ranks.call(TrainerActor.end_save, self.role)
                break
            await asyncio.sleep(_SAVE_POLL_S)
        if failure := next((end for end in ends if isinstance(end, OSError)), None):
            raise failure
        await asyncio.to_thread(finish_save, self.folder, [e for e in ends if isinstance(e, Part)])


@dataclass
class RemoteModel(StoredInBackground):
    """One role's model as the driver calls it. Each call goes to all the trainer's ranks."""

    ranks: WorkerGroup
    role: str
    sampled_role: str = POLICY  # whose samplers wrote its batches, and so their routes
    _sizing: Sizing | None = field(default=None, init=False)

    async def score(self, batch: Batch) -> Pass[Any]:
        return await self._run_pass(batch, None)

    async def forward_backward(self, batch: Batch, loss: Loss[Any]) -> Pass[Any]:
        return await self._run_pass(batch, loss)

    async def step(self, lr: float, denominator: float = 1.0) -> float:
        norms = await self.ranks.call(TrainerActor.step, self.role, lr, denominator)
        return norms[0]  # all ranks give the same

    async def save(self, folder: Path) -> None:
        with writing(folder):
            await (await self.begin_save(folder)).finish()

    async def begin_save(self, folder: Path) -> PendingSave:
        await self.ranks.call(TrainerActor.begin_save, self.role, folder)
        return RemoteSave(self.ranks, self.role, folder)

    async def load(self, folder: Path) -> None:
        await self.ranks.call(TrainerActor.load, self.role, folder)

    async def export(self, folder: Path) -> None:
        await self.ranks.call(TrainerActor.export, self.role, folder)

    async def _run_pass(self, batch: Batch, loss: Loss[Any] | None) -> Pass[Any]:
        if not self._sizing:  # only now is the device as full as it will be in every pass
            sizings = await self.ranks.call(TrainerActor.sizing, self.role)
            self._sizing = min(sizings, key=lambda own: (own.recomputed_capacity, own.capacity))
        layout = self._sizing.parallelism
        put = partial(self._for_several, layout=layout)
        replays = self.role == self.sampled_role
        dealt = split_for_dp(batch, self._sizing, trains=bool(loss), replays=replays)
        shares = [put(replace(share, routes={})) for share in dealt]
        routes = [{n: put(own) for n, own in share.routes.items()} for share in dealt]
        del dealt  # which holds a copy of the routes
        places = ((layout.data_rank(rank), layout.stage(rank)) for rank in range(layout.ranks))
        arguments = [(self.role, shares[n], loss, routes[n].get(stage)) for n, stage in places]
        return assemble(await self.ranks.call_each(TrainerActor.run_pass, arguments))

    def _for_several(self, value: Any, layout: Parallelism) -> Any:
        """An argument for a share's ranks. For neighbours, their relay's call has it once."""
        is_one_call = layout.ranks > MOST_DIRECT_CALLS and layout.pipeline == 1
        return value if is_one_call else self.ranks.put(value)


def send_by_value(code: Any) -> None:
    """A user's loss runs on the trainer's ranks, which cannot import the file that it is in."""
    module = sys.modules.get(getattr(code, "__module__", ""))
    if module and module.__name__.partition(".")[0] not in ("agentic_rl", "torch", "builtins"):
        cloudpickle.register_pickle_by_value(module)
