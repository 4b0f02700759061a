"""Dealing a batch to data-parallel ranks, and putting their results together."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from agentic_rl.batching.in_runs import InRuns
from agentic_rl.batching.micro_batches import Sizing, plan
from agentic_rl.batching.rows import PackedRows
from agentic_rl.batching.sorted_rows import SortedRows, Work
from agentic_rl.core.batch import Batch, Columns, Row
from agentic_rl.core.model import Pass
from agentic_rl.core.routes import TokenRoutes


@dataclass(frozen=True)
class _Sent:
    """A tensor on its way to another process. As an array it pickles far faster."""

    tensor: Tensor
    stride: int = 0  # as for `InRuns`

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return torch.from_numpy, (InRuns(self.tensor.numpy(), self.stride),)
        except (TypeError, RuntimeError):  # numpy has no such type, as for bfloat16
            return torch.clone, (self.tensor,)


@dataclass(frozen=True)
class Share:
    """All that one data-parallel rank is sent for a pass."""

    rows: PackedRows
    teacher_rows: PackedRows | None
    columns: Columns
    runs: list[list[int]]  # each micro-batch's rows; one without any only keeps ranks in step
    column_index: Tensor  # where the micro-batches' action tokens stand in the whole batch
    recompute: bool
    batch_work: Work  # of all the shares, with every prefix counted once
    teachers_work: Work | None
    # By pipeline stage: its own layers' routes, for each of the rows' ids. It needs no other's.
    routes: dict[int, TokenRoutes] = field(default_factory=dict)

    def micro_batches(self, stage: int = 0) -> list[Batch]:
        rows = self.rows.unpacked(self.routes.get(stage))
        teacher_rows = self.teacher_rows.unpacked() if self.teacher_rows else None
        return list(map(Batch(rows, self.columns, teacher_rows).select, self.runs))

    def __getstate__(self) -> dict[str, Any]:
        columns = Columns(**{name: _Sent(column) for name, column in vars(self.columns).items()})
        return vars(self) | {"columns": columns, "column_index": _Sent(self.column_index, 1)}


class SharePass(NamedTuple):
    """What a model computed for a share."""

    outputs: Any  # a named tuple of tensors
    column_index: Tensor  # where they stand in the whole batch's columns
    computed_tokens: int

    def __reduce__(self) -> tuple[Any, ...]:
        outputs = type(self.outputs)(*map(_Sent, self.outputs))
        return SharePass, (outputs, _Sent(self.column_index, 1), self.computed_tokens)


def split_for_dp(
    batch: Batch, sizing: Sizing, *, trains: bool, replays: bool = False
) -> list[Share]:
    """A share for each data-parallel rank, of about equal cost and equally many micro-batches.

    Only a model that `replays` gets the sampler's routes.
    """
    layout, rows = sizing.parallelism, SortedRows.of(batch, sizing.min_shared)
    work, teachers_work = rows.work, None
    if batch.teacher_rows:  # they add a hint to the policy's, so what fits them fits both
        rows = SortedRows.of(Batch(batch.teacher_rows, batch.columns), sizing.min_shared)
        teachers_work = rows.work
    planned, places = plan(rows, sizing, trains=trains), rows.numbers.argsort().tolist()
    # Ranks in lockstep wait for every pass, and virtual stages take them in whole rounds.
    count = max(map(len, planned.ranks))
    count += -count % (layout.pipeline if layout.virtual_pipeline > 1 else 1)
    shares = []
    for runs in planned.ranks:
        numbers = [number for run in runs for number in run.numbers]
        depth_first = sorted(numbers, key=places.__getitem__)
        own, renumbered = batch.select(depth_first), {n: at for at, n in enumerate(depth_first)}
        share = Share(
            rows=(packed := PackedRows.of(own.rows)),
            teacher_rows=None if own.teacher_rows is None else PackedRows.of(own.teacher_rows),
            columns=own.columns,
            runs=[[renumbered[n] for n in run.numbers] for run in runs]
            + [[]] * (count - len(runs)),
            column_index=batch.column_index(numbers),
            recompute=planned.recompute,
            batch_work=work,
            teachers_work=teachers_work,
            routes=_routes_by_stage(own.rows, packed, sizing) if replays else {},
        )
        shares.append(share)
    return shares


def _routes_by_stage(rows: list[Row], packed: PackedRows, sizing: Sizing) -> dict[int, TokenRoutes]:
    if not rows or not (table := rows[0].routes):
        return {}
    ends = [(row.path, shared) for row, shared in zip(rows, packed.shared.tolist(), strict=True)]
    stages = enumerate(sizing.routed_layers)
    return {stage: table.read(ends, layers) for stage, layers in stages if layers}


def assemble(answers: Iterable[SharePass | None]) -> Pass[Any]:
    """Joins the ranks' answers in the batch's order. One rank answers for each share."""
    passes = [answer for answer in answers if answer]
    index = torch.cat([one.column_index for one in passes])
    columns = map(torch.cat, zip(*(one.outputs for one in passes), strict=True))
    ordered = (torch.empty_like(column).index_copy_(0, index, column) for column in columns)
    return Pass(type(passes[0].outputs)(*ordered), sum(one.computed_tokens for one in passes))
