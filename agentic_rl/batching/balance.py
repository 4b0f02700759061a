"""Dividing rows among data-parallel ranks, so that all finish together."""

import heapq
import math
from collections.abc import Iterator

import numpy as np

from agentic_rl.batching.sorted_rows import Cost, SortedRows
from agentic_rl.core.prefix import Indices

_GOOD_ENOUGH = 1.04  # the slowest rank's cost, over an even share with nothing repeated
_MOST_RUNS_A_RANK = 32


def balance(rows: SortedRows, cost: Cost, ranks: int) -> list[SortedRows]:
    """Each rank's rows. A prefix is computed by every rank that has a row under it."""
    best, least = [rows], math.inf
    for owners in _assignments(rows, cost, ranks):
        stops = np.bincount(owners, minlength=ranks).cumsum()
        parts = [rows[own] for own in np.split(owners.argsort(kind="stable"), stops[:-1])]
        costs = np.array([cost.of(part.work) for part in parts])
        # Repeating a prefix must pay: twice the work has to be at least 1.4 times as fast.
        if (score := costs.max() ** 2 * costs.sum()) < least:
            best, least = parts, score
        if costs.max() <= _GOOD_ENOUGH * cost.of(rows.work) / ranks:
            break
    return best


def _assignments(rows: SortedRows, cost: Cost, ranks: int) -> Iterator[Indices]:
    """Ways to give each row a rank."""
    own, prefixes = rows.own_costs(cost), cost.of_prefixes(rows.shared)
    total = own.sum()
    # One run of neighbours for each rank repeats the fewest prefixes, and suits small rows.
    yield ((own.cumsum() - own / 2) * ranks // total).astype(np.int64).clip(max=ranks - 1)

    def dealt(runs: list[Indices]) -> Indices:
        costs = [prefixes[run[0]] + own[run].sum() for run in runs]
        return np.repeat(_largest_first(costs, ranks), list(map(len, runs)))

    # Large rows and trees even out better when dealt from the largest down: first with every long
    # prefix on one rank, and then in ever smaller runs.
    yield dealt(rows.runs(cost, total / ranks / 2, limit=math.inf))
    for halvings in range(math.ceil(math.log2(ranks * _MOST_RUNS_A_RANK)) + 1):
        yield dealt(runs := rows.runs(cost, size := total / 2**halvings, limit=size))
        if len(runs) == len(own):
            return


def _largest_first(costs: list[float], ranks: int) -> list[int]:
    """A rank for each cost: the one that has the least so far."""
    loads, owners = [(0.0, rank) for rank in range(ranks)], [0] * len(costs)
    for number in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        load, owners[number] = loads[0]
        heapq.heapreplace(loads, (load + costs[number], owners[number]))
    return owners
