"""Rows in depth-first order: what they cost, and where to cut them."""

import math
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agentic_rl.batching.forest import shared_length
from agentic_rl.batching.rows import depth_first_order
from agentic_rl.core.batch import Batch
from agentic_rl.core.prefix import Indices

# A run grows past its budget rather than end where more than this share of it is computed again.
_MOST_REPEATED = 1 / 8


class Work(NamedTuple):
    """What a forward pass has to compute."""

    tokens: float
    pairs: float  # of a query and a key
    actions: float


class Cost(NamedTuple):
    """The multiplications for each of the units in `Work`."""

    token: float
    pair: float
    action: float

    def of(self, work: Work) -> float:
        return self.token * work.tokens + self.pair * work.pairs + self.action * work.actions

    def of_prefixes(self, lengths: Indices) -> NDArray[Any]:
        return self.token * lengths + self.pair * _pairs(lengths)


@dataclass(frozen=True)
class SortedRows:
    """Enough about the rows to plan their forests without building them."""

    numbers: Indices  # in the batch
    lengths: Indices  # of the inputs
    shared: Indices  # with the row before
    actions: Indices
    has_images: NDArray[np.bool_]

    def __post_init__(self) -> None:
        # Equal ids may stand for different images, so a row with any shares nothing.
        self.shared[1:][self.has_images[1:] | self.has_images[:-1]] = 0

    @classmethod
    def of(cls, batch: Batch, min_shared: int | None) -> "SortedRows":
        unsorted = [row.inputs for row in batch.rows]
        order = depth_first_order(unsorted)
        inputs = [unsorted[number] for number in order]
        shared = [0, *(shared_length(*pair, min_shared) for pair in pairwise(inputs))]
        return cls(
            np.array(order, np.int64),
            np.array([prefix.length for prefix in inputs], np.int64),
            np.array(shared[: len(order)], np.int64),
            np.array([len(batch.rows[number].actions) for number in order], np.int64),
            np.array([bool(batch.rows[number].images) for number in order], bool),
        )

    def __getitem__(self, places: slice) -> "SortedRows":
        """One of the parts that `regrouped` made."""
        return SortedRows(*(column[places] for column in vars(self).values()))

    def regrouped(self, owners: Indices) -> "SortedRows":
        """Each owner's rows in turn, as a forest of their own. `owners` has one for each row."""
        places = owners.argsort(kind="stable")
        # In depth-first order, two rows share the least that any neighbours between them share.
        between = np.minimum.reduceat(np.append(self.shared, 0), places + 1)[:-1]
        shared = np.zeros_like(self.shared)
        shared[1:] = np.where(np.diff(owners[places]) == 0, between, 0)
        columns: dict[str, Any] = {name: column[places] for name, column in vars(self).items()}
        return replace(SortedRows(**columns), shared=shared)

    def work_of_parts(self, counts: Indices) -> Work:
        """Arrays of the work of each part of a regrouping, given how many rows each has."""
        pairs = _pairs(self.lengths) - _pairs(self.shared)
        owners = np.arange(len(counts)).repeat(counts)
        units = self.lengths - self.shared, pairs, self.actions
        return Work._make(np.bincount(owners, unit, len(counts)) for unit in units)

    @property
    def work(self) -> Work:
        """The work of one forest that holds all the rows."""
        pairs = _pairs(self.lengths) - _pairs(self.shared)
        return Work((self.lengths - self.shared).sum(), pairs.sum(), self.actions.sum())

    def own_costs(self, cost: Cost) -> NDArray[Any]:
        """What each row adds to those before it."""
        own = cost.of_prefixes(self.lengths) - cost.of_prefixes(self.shared)
        return own + cost.action * self.actions

    def runs(self, cost: Cost, budget: float, limit: float) -> list[int]:
        """How many neighbouring rows each run takes, so that it costs about `budget`.

        The prefix that a cut goes through is computed on both sides of it. So a run ends where
        that wastes the least, and may grow up to `limit` to find such a place.
        """
        # Lists, as most runs have so few rows that a call to numpy costs more than their sums.
        repeated = [*cost.of_prefixes(self.shared).tolist(), 0]
        ends = [0, *self.own_costs(cost).cumsum().tolist()]
        # Beyond this, any cut will do.
        enough = (1 + 1 / _MOST_REPEATED) * float(cost.of_prefixes(self.lengths).max(initial=0))
        reach = max(budget, min(limit, enough))
        counts, start = [], 0
        while start < len(self.numbers):
            origin = ends[start] - repeated[start]
            within = bisect_right(ends, origin + budget) - 1 - start
            stops = range(start + 1, max(bisect_right(ends, origin + reach), start + 2))
            counts.append(_best_count((repeated[n] / (ends[n] - origin) for n in stops), within))
            start += counts[-1]
        return counts


def _best_count(wastes: Iterable[float], within_budget: int) -> int:
    """How many rows a run takes, given the share that a cut after each of them repeats."""
    best, least = 1, math.inf
    for count, waste in enumerate(wastes, start=1):
        if waste <= least:
            best, least = count, waste
        if count >= within_budget and least <= _MOST_REPEATED:
            break
    return best


def _pairs(lengths: Indices) -> NDArray[Any]:
    return lengths * (lengths + 1) / 2
