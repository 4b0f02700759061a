"""What a model is trained on: unpadded rows, and columns with one value per action token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from agentic_rl.core.prefix import Indices, Prefix
from agentic_rl.core.routes import RouteTable
from agentic_rl.core.sampling import Constraint, Image


class ConstrainedReply(NamedTuple):
    start: int  # among its row's actions
    stop: int
    constraint: Constraint


@dataclass(frozen=True)
class Row:
    """A sequence exactly as the sampler saw it."""

    path: Prefix  # in a tree that all the rows of a batch share; it ends with an action
    actions: Indices  # the positions of the sampled tokens that this row trains
    images: tuple[Image, ...] = ()
    constrained: tuple[ConstrainedReply, ...] = ()
    routes: RouteTable | None = None  # of the whole tree, so that a shared token has one

    @property
    def tokens(self) -> Indices:
        return self.path.ids()

    @property
    def inputs(self) -> Prefix:
        """The tokens that a model must read: all but the last, which is only a target."""
        return self.path.cut(self.path.length - 1)

    @property
    def targets(self) -> Indices:
        """The ids of the action tokens."""
        return self.path.ids(first := int(self.actions[0]))[self.actions - first]


class Columns(SimpleNamespace):
    """Tensors of shape [action tokens], row after row. A method may add any of its own."""

    # Every batch has these:
    episode: Tensor  # which of the batch's episodes sampled it
    turn: Tensor  # and in which of its turns
    temperature: Tensor
    sampler_logprobs: Tensor  # NaN where the sampler's is not known
    sampler_version: Tensor  # of the weights that sampled it; -1 where not known
    token_rewards: Tensor  # a turn's is on its last token
    # These are added on the way to an update, where they are needed:
    loss_weights: Tensor  # its share of the update; holds every denominator
    advantages: Tensor
    old_logprobs: Tensor  # the trainer's, before this batch's first update
    episode_log_ratio: Tensor  # its episode's mean, if that spans several rows
    reference_logprobs: Tensor
    importance: Tensor  # corrects for the sampler's weights; 0 drops the token
    old_values: Tensor  # a critic's, before this batch's first update
    returns: Tensor

    def __contains__(self, name: str) -> bool:
        return name in vars(self)

    def __or__(self, more: Mapping[str, Tensor]) -> "Columns":
        return Columns(**{**vars(self), **more})

    def __getitem__(self, index: Tensor) -> "Columns":
        # Unlike `column[index]`, this is quick for a small part, and starts no threads for it.
        index = index.nonzero()[:, 0] if index.dtype == torch.bool else index
        return Columns(**{name: own.index_select(0, index) for name, own in vars(self).items()})

    def to(self, device: torch.device) -> "Columns":
        return Columns(**{name: column.to(device) for name, column in vars(self).items()})


@dataclass(frozen=True)
class Batch:
    rows: list[Row]
    columns: Columns
    teacher_rows: list[Row] | None = None  # the same actions, as the starting model is to see them

    def with_columns(self, **columns: Tensor) -> "Batch":
        return replace(self, columns=self.columns | columns)

    def column_index(self, rows: Sequence[int]) -> Tensor:
        """Where the action tokens of these rows stand in the columns."""
        spans = [np.arange(self._offsets[row], self._offsets[row + 1]) for row in rows]
        return torch.from_numpy(np.concatenate([np.empty(0, np.int64), *spans]))

    def select(self, rows: Sequence[int]) -> "Batch":
        teacher_rows = [self.teacher_rows[row] for row in rows] if self.teacher_rows else None
        columns = self.columns[self.column_index(rows)]
        return Batch([self.rows[row] for row in rows], columns, teacher_rows)

    def rows_with(self, wanted: Tensor) -> "Batch":
        """The rows that have at least one action token for which `wanted` is true."""
        if wanted.all():
            return self
        wanted_before_row = np.searchsorted(np.flatnonzero(wanted.numpy()), self._offsets)
        rows = np.flatnonzero(np.diff(wanted_before_row))
        return self if len(rows) == len(self.rows) else self.select(rows.tolist())

    @cached_property
    def _offsets(self) -> list[int]:
        """Where each row begins in the columns, and then where the last one ends."""
        return list(accumulate((len(row.actions) for row in self.rows), initial=0))
