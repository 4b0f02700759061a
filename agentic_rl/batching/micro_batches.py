"""Cutting a batch into forests that fit a token budget."""

from dataclasses import dataclass

import torch
from torch import Tensor

from agentic_rl.batching.forest import (
    Forest,
    build_forest,
    dictionary_order,
    row_inputs,
    shared_lengths,
)
from agentic_rl.core.batch import Batch, Columns


@dataclass(frozen=True)
class MicroBatch:
    forest: Forest
    column_index: Tensor  # where its action tokens stand in the whole batch's columns
    columns: Columns  # of just those tokens

    @classmethod
    def of(cls, batch: Batch, rows: list[int], min_shared: int | None) -> "MicroBatch":
        forest = build_forest([batch.rows[row] for row in rows], min_shared)
        index = batch.column_index(rows)
        return cls(forest, index, batch.columns[index])

    def to(self, device: torch.device) -> "MicroBatch":
        """This waits for the device, so move all micro-batches before computing the first."""
        index, columns = self.column_index.to(device), self.columns.to(device)
        return MicroBatch(self.forest.to(device), index, columns)


@dataclass(frozen=True)
class SortedRows:
    """Rows in dictionary order: enough to plan their forests without building them."""

    numbers: list[int]  # in the batch
    lengths: list[int]
    shared: list[int]  # with the row before

    @classmethod
    def of(cls, batch: Batch, min_shared: int | None) -> "SortedRows":
        order = dictionary_order(batch.rows)
        rows = [batch.rows[index] for index in order]
        return cls(order, [len(row_inputs(row)) for row in rows], shared_lengths(rows, min_shared))

    def __getitem__(self, run: slice) -> "SortedRows":
        shared = self.shared[run]
        if shared:
            shared[0] = 0  # the row before it is left behind
        return SortedRows(self.numbers[run], self.lengths[run], shared)

    @property
    def tokens(self) -> int:
        return sum(self.lengths) - sum(self.shared)

    def split(self, token_budget: int) -> list[list[int]]:
        """The rows of each micro-batch. One that is longer than the budget stands alone."""
        runs, start = [], 0
        while start < len(self.numbers):
            stop = self._next_cut(start, token_budget)
            runs.append(self.numbers[start:stop])
            start = stop
        return runs

    def _next_cut(self, start: int, token_budget: int) -> int:
        """The row that begins the next micro-batch, and whose shared prefix is computed again.

        Of the cuts that fill at least half of the budget, it is the last that repeats the least.
        """
        tokens = self.lengths[start]
        cuts = []
        for row in range(start + 1, len(self.lengths)):
            grown = tokens + self.lengths[row] - self.shared[row]
            if 2 * tokens >= token_budget or grown > token_budget:
                cuts.append(row)
            if grown > token_budget:
                return min(reversed(cuts), key=self.shared.__getitem__)
            tokens = grown
        return len(self.lengths)
