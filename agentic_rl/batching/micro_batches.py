"""Dividing rows among data-parallel ranks, and each rank's rows into micro-batches."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise, zip_longest
from typing import NamedTuple

import numpy as np

from agentic_rl.batching.sorted_rows import Cost, SortedRows
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.core.prefix import Indices

_GOOD_ENOUGH = 1.04  # the slowest rank's cost, over an even share with nothing repeated
_MOST_RUNS_A_RANK = 32
_IN_TOKENS = Cost(token=1, pair=0, action=0)
_RECOMPUTED_COST = 1.25  # a second forward pass of the layers, which is a quarter of the whole
_MOST_ROW_LENGTHS = 2  # the memory that sharing may take, once the user has asked to save some


def balance(rows: SortedRows, cost: Cost, ranks: int) -> list[SortedRows]:
    """Each rank's rows. A prefix is computed by every rank that has a row under it."""
    best, least = (rows, np.array([len(rows.numbers)])), math.inf
    for owners in _assignments(rows, cost, ranks):
        parts, counts = rows.regrouped(owners), np.bincount(owners, minlength=ranks)
        costs = np.asarray(cost.of(parts.work_of_parts(counts)))
        # Repeating a prefix must pay: twice the work has to be at least 1.4 times as fast.
        if (score := costs.max() ** 2 * costs.sum()) < least:
            best, least = (parts, counts), score
        if costs.max() <= _GOOD_ENOUGH * cost.of(rows.work) / ranks:
            break
    return [best[0][own] for own in _slices(best[1])]


def _slices(counts: Indices) -> list[slice]:
    return [slice(*ends) for ends in pairwise([0, *counts.cumsum().tolist()])]


def _assignments(rows: SortedRows, cost: Cost, ranks: int) -> Iterator[Indices]:
    """Ways to give each row a rank."""
    own, prefixes = rows.own_costs(cost), cost.of_prefixes(rows.shared)
    total = own.sum()
    # One run of neighbours for each rank repeats the fewest prefixes, and suits small rows.
    yield ((own.cumsum() - own / 2) * ranks // total).astype(np.int64).clip(max=ranks - 1)

    def dealt(counts: list[int]) -> Indices:
        firsts = np.cumsum([0, *counts[:-1]])
        costs = prefixes[firsts] + np.add.reduceat(own, firsts)
        return np.repeat(_largest_first(costs.tolist(), ranks), counts)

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


@dataclass(frozen=True)
class Sizing:
    """What a model's ranks tell the driver, so that it can plan their micro-batches."""

    parallelism: Parallelism
    cost: Cost
    min_shared: int | None
    is_padded: bool  # the model takes rows side by side, and not as a forest
    is_in_lockstep: bool  # its ranks wait for each other in every layer, as for experts or FSDP
    budget: int  # tokens of a micro-batch, unless a row or a shared prefix needs more
    is_users_budget: bool
    capacity: int  # the tokens that fit into the free memory
    recomputed_capacity: int  # and with recomputation, or with no backward pass
    recompute: bool | None  # None decides for each batch
    # For each pipeline stage, the layers of a route that it can replay.
    routed_layers: tuple[tuple[int, ...], ...] = ()

    def budget_and_limit(self, longest_row: int, *, keeps_activations: bool) -> tuple[int, int]:
        """The tokens that a micro-batch should have, and the most that it may have."""
        capacity = self.capacity if keeps_activations else self.recomputed_capacity
        if not self.is_users_budget:
            return min(self.budget, capacity), capacity
        allowed = max(self.budget, _MOST_ROW_LENGTHS * longest_row)
        if not keeps_activations and not self.recompute and longest_row <= self.capacity:
            # The memory that those tokens would have taken holds more without their activations.
            allowed = allowed * capacity // self.capacity
        return self.budget, max(self.budget, min(allowed, capacity))


class Run(NamedTuple):
    """A planned micro-batch."""

    cost: float
    tokens: float
    numbers: list[int]  # of its rows, in the batch


@dataclass(frozen=True)
class Plan:
    ranks: list[list[Run]]  # for each, from the costliest down, so that like ones run together
    recompute: bool

    def cost(self, *, in_lockstep: bool) -> float:
        """The cost until the last rank is done."""
        costs = [[run.cost for run in runs] for runs in self.ranks]
        rounds = zip_longest(*costs, fillvalue=0.0)
        total = sum(map(max, rounds)) if in_lockstep else max(map(sum, costs))
        return total * (_RECOMPUTED_COST if self.recompute else 1)


def plan(rows: SortedRows, sizing: Sizing, *, trains: bool) -> Plan:
    ranks = sizing.parallelism.data
    by_rank = _cut(balance(rows, sizing.cost, ranks), sizing, trains)
    if not sizing.is_in_lockstep or ranks == 1:
        return by_rank
    # Equal totals are then not enough: each round takes as long as its costliest micro-batch.
    [runs] = (whole := _cut([rows], sizing, trains)).ranks
    by_round = replace(whole, ranks=[runs[rank::ranks] for rank in range(ranks)])
    return min(by_rank, by_round, key=lambda choice: choice.cost(in_lockstep=True))


def _cut(parts: list[SortedRows], sizing: Sizing, trains: bool) -> Plan:
    """Recomputes if a micro-batch needs it, or if that costs less than the prefixes it spares."""
    longest = max(int(rows.lengths.max(initial=0)) for rows in parts)

    def with_recomputation(recompute: bool) -> Plan:
        keeps = trains and not recompute
        budget, limit = sizing.budget_and_limit(longest, keeps_activations=keeps)
        # The longest row has to fit anyway, and its neighbours add little to it.
        limit = max(limit, longest + longest // 8)
        return Plan([_runs(rows, sizing, budget, limit) for rows in parts], recompute)

    if not trains or sizing.recompute is not None:
        return with_recomputation(trains and bool(sizing.recompute))
    plain, least = with_recomputation(False), max(sizing.cost.of(rows.work) for rows in parts)
    if any(run.tokens > sizing.capacity for runs in plain.ranks for run in runs):
        return with_recomputation(True)
    if plain.cost(in_lockstep=False) <= _RECOMPUTED_COST * least:
        return plain
    return min(plain, with_recomputation(True), key=lambda one: one.cost(in_lockstep=False))


def _runs(rows: SortedRows, sizing: Sizing, budget: int, limit: int) -> list[Run]:
    """A row with images is alone."""
    owners, alone = rows.has_images.cumsum() - 1, int(rows.has_images.sum())
    plain = (
        rows.regrouped(rows.has_images.astype(np.int64))[: len(owners) - alone] if alone else rows
    )
    if sizing.is_padded:
        owners[~rows.has_images] = alone + _of_like_length(plain.lengths, budget)
    else:
        # A pipeline's stages idle unless there is a micro-batch for each of them.
        budget = min(budget, math.ceil(rows.work.tokens / sizing.parallelism.pipeline))
        lengths = plain.runs(_IN_TOKENS, budget, limit)
        owners[~rows.has_images] = alone + np.arange(len(lengths)).repeat(lengths)
    parts, counts = rows.regrouped(owners), np.bincount(owners)
    work, numbers = parts.work_of_parts(counts), parts.numbers.tolist()
    costs, tokens = np.array([sizing.cost.of(work), work.tokens]).tolist()
    runs = map(Run, costs, tokens, (numbers[own] for own in _slices(counts)))
    return sorted(runs, reverse=True)


def _of_like_length(lengths: Indices, budget: int) -> Indices:
    """Each row's run, which fits the budget when padded to its longest row."""
    owners, number, rest = np.zeros_like(lengths), 0, np.argsort(-lengths, kind="stable")
    while len(rest):
        run, rest = np.split(rest, [max(1, budget // lengths[rest[0]])])
        owners[run], number = number, number + 1
    return owners
