"""One step of one rank, in the order of a colocated run's phases."""

import gc
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from agentic_rl.batching.shares import Share, split_for_dp
from agentic_rl.batching.sorted_rows import SortedRows
from agentic_rl.core.batch import Batch
from agentic_rl.core.episode import POLICY
from agentic_rl.core.model import REFERENCE
from agentic_rl.devices.rendezvous import FileRendezvous
from agentic_rl.models.architecture import read_config
from agentic_rl.models.registry import can_branch
from agentic_rl.trainers.backend import load_roles
from agentic_rl.trainers.dry_run import stand_ins
from agentic_rl.trainers.dry_run.job import CannotRunDryError, DryJob, RankReport, Usage
from agentic_rl.trainers.dry_run.ledger import Ledger
from agentic_rl.trainers.dry_run.mode import DryMode
from agentic_rl.trainers.dry_run.stand_ins import DryDevice
from agentic_rl.weights.transports import BucketMeta, SharedMemory, in_buckets


def run_stage(job: DryJob, stage: int) -> RankReport:
    """Runs a step as a pipeline stage's first rank. The process is of no other use afterwards."""
    torch.set_num_threads(1)
    ledger, layout = Ledger(), job.settings.parallelism
    stand_ins.install(job.settings, ledger)
    is_gloo = job.settings.device.collective_backend == "gloo"
    mode = DryMode(ledger, job.expert_load if layout.expert > 1 else 1.0, is_gloo=is_gloo)
    try:
        with tempfile.TemporaryDirectory() as scratch, mode:
            return _Rank(job, stage, ledger, Path(scratch)).step()
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or can_branch(read_config(job.folder)):
            raise
        # The layers of other families may call operators that have no meta kernel.
        raise CannotRunDryError(str(error).strip().partition("\n")[0]) from error


class _Rank:
    def __init__(self, job: DryJob, stage: int, ledger: Ledger, scratch: Path) -> None:
        self._job, self._stage, self._ledger = job, stage, ledger
        self._layout = layout = job.settings.parallelism
        self._device = DryDevice(job.settings.device, ledger.device, job.room_bytes, layout.ranks)
        settings = replace(job.settings, device=self._device)
        rank = stage * layout.ranks // layout.pipeline
        self._models: dict[str, Any] = load_roles(
            job.folder, settings, rank, FileRendezvous(scratch)
        )
        gc.collect()  # of what only the loading needed
        self._sizings = {role: model.sizing() for role, model in self._models.items()}

    def step(self) -> RankReport:
        ledger, buckets, written = self._ledger, list[int](), list[int]()
        shares, state = {role: self._deal(role) for role in self._models}, ledger.device.live
        if self._job.stops_when_full:
            ledger.device.limit = self._job.room_bytes
        phases = {"train": self._measured(lambda: self._train(shares))}
        self._offload(keeps_policy=True)
        phases["sync"] = self._measured(lambda: buckets.extend(self._sync()))
        self._offload(keeps_policy=False)
        phases["rollout"] = self._measured(lambda: None)
        phases["save"] = self._measured(lambda: written.append(self._save()))
        sizes = [size for share in shares[POLICY] for size in self._sizes(share)]
        return RankReport(
            phases=phases,
            state_bytes=state,
            bucket_bytes=max(buckets),
            written_bytes=sum(written),
            checkpoint_bytes=sum(self._models[r].checkpoint_bytes() for r in self._job.losses),
            recompute=shares[POLICY][0].recompute,
            micro_batch_tokens=max(sizes),
            computed_tokens=sum(sizes),
            forest_tokens=self._tokens(self._job.batch),
        )

    def _measured(self, work: Callable[[], None]) -> Usage:
        self._ledger.start_phase()
        work()
        return self._ledger.usage()

    def _deal(self, role: str) -> list[Share]:
        job, sizing = self._job, self._sizings[role]
        if job.is_sample:
            sizing = replace(sizing, parallelism=replace(self._layout, data=1))
        return split_for_dp(job.batch, sizing, trains=role in job.losses)

    def _train(self, shares: dict[str, list[Share]]) -> None:
        has_teacher = self._job.batch.teacher_rows is not None
        for role, model in self._models.items():
            share, loss = self._fullest(shares[role]), self._job.losses.get(role)
            if loss:
                teacher = self._models[REFERENCE] if has_teacher and role == POLICY else None
                model.forward_backward(share, loss, teacher)
                model.step(0.0, 1.0)
            else:
                model.score(share)

    def _fullest(self, shares: list[Share]) -> Share:
        """The share with the largest micro-batch. Of a sample, only its largest ones."""
        share = max(shares, key=lambda one: max(self._sizes(one)))
        if not self._job.is_sample:
            return share
        by_size = sorted(zip(self._sizes(share), share.runs, strict=True), reverse=True)
        return replace(share, runs=[run for _, run in by_size[: self._micro_batches_to_peak()]])

    def _micro_batches_to_peak(self) -> int:
        if self._job.settings.backend.uses_fsdp:
            return 2  # the second finds the first's gradients in memory
        stages = self._layout.pipeline
        return 2 * stages if self._layout.virtual_pipeline > 1 else stages - self._stage

    def _sizes(self, share: Share) -> list[int]:
        return list(map(self._tokens, share.micro_batches()))

    def _tokens(self, batch: Batch) -> int:
        min_shared = self._sizings[POLICY].min_shared
        return int(SortedRows.of(batch, min_shared).work.tokens) if batch.rows else 0

    def _offload(self, *, keeps_policy: bool) -> None:
        for role, model in self._models.items() if self._job.settings.offloads else ():
            model.offload(keep_weights=keeps_policy and role == POLICY)

    def _sync(self) -> Iterator[int]:
        """Yields the bytes of each bucket."""
        sender: Any = SharedMemory(self._device, receivers=1).open_sender(0)
        for bucket in in_buckets(self._models[POLICY].weights(), self._job.bucket_bytes):
            BucketMeta.send(bucket, sender)
            yield sum(tensor.nbytes for tensor in bucket.values())
            del bucket  # as the sender does, before the next is gathered

    def _save(self) -> int:
        """Returns the bytes to write. The copies of all roles exist together."""
        snapshots = [self._models[role].snapshot() for role in self._job.losses]
        for snapshot in snapshots:
            snapshot.begin_copy()
        return sum(snapshot.nbytes for snapshot in snapshots)
