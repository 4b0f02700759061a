"""Cutting a batch into forests that fit a token budget."""

from dataclasses import dataclass

from torch import Tensor

from agentic_rl.batching.forest import (
    Forest,
    build_forest,
    dictionary_order,
    row_inputs,
    shared_lengths,
)
from agentic_rl.core.batch import Batch


@dataclass(frozen=True)
class MicroBatch:
    forest: Forest
    column_index: Tensor  # where its action tokens stand in the whole batch's columns


def split(batch: Batch, token_budget: int, min_shared: int | None) -> list[MicroBatch]:
    """A row longer than the budget gets a micro-batch of its own."""
    order = dictionary_order(batch.rows)
    rows = [batch.rows[index] for index in order]
    lengths = [len(row_inputs(row)) for row in rows]
    shared = shared_lengths(rows, min_shared)
    micro_batches = []
    start = 0
    while start < len(rows):
        stop = _next_cut(start, lengths, shared, token_budget)
        forest = build_forest(rows[start:stop], min_shared)
        micro_batches.append(MicroBatch(forest, batch.column_index(order[start:stop])))
        start = stop
    return micro_batches


def _next_cut(start: int, lengths: list[int], shared: list[int], token_budget: int) -> int:
    """A cut repeats the prefix it crosses: take the cheapest that half fills the budget."""
    tokens = lengths[start]
    cuts = []
    for row in range(start + 1, len(lengths)):
        grown = tokens + lengths[row] - shared[row]
        if 2 * tokens >= token_budget or grown > token_budget:
            cuts.append(row)
        if grown > token_budget:
            return min(reversed(cuts), key=shared.__getitem__)
        tokens = grown
    return len(lengths)
