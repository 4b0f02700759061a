"""Rows in depth-first order: what they cost, and where to cut them."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agentic_rl.batching.forest import shared_length
from agentic_rl.batching.rows import depth_first_order
from agentic_rl.core.batch import Batch
from agentic_rl.core.prefix import Indices, Prefix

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
    inputs: list[Prefix]
    lengths: Indices  # of the inputs
    shared: Indices  # with the row before
    actions: Indices
    has_images: NDArray[np.bool_]
    min_shared: int | None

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
            inputs,
            np.array([prefix.length for prefix in inputs], np.int64),
            np.array(shared[: len(order)], np.int64),
            np.array([len(batch.rows[number].actions) for number in order], np.int64),
            np.array([bool(batch.rows[number].images) for number in order], bool),
            min_shared,
        )

    def __getitem__(self, places: Indices) -> "SortedRows":
        """The rows at these places, which must ascend."""
        inputs, shared = [self.inputs[place] for place in places.tolist()], self.shared[places]
        shared[:1] = 0
        for gap in np.flatnonzero(np.diff(places) > 1).tolist():
            shared[gap + 1] = shared_length(inputs[gap], inputs[gap + 1], self.min_shared)
        return SortedRows(
            self.numbers[places],
            inputs,
            self.lengths[places],
            shared,
            self.actions[places],
            self.has_images[places],
            self.min_shared,
        )

    @property
    def work(self) -> Work:
        """The work of one forest that holds all the rows."""
        pairs = _pairs(self.lengths) - _pairs(self.shared)
        return Work((self.lengths - self.shared).sum(), pairs.sum(), self.actions.sum())

    def own_costs(self, cost: Cost) -> NDArray[Any]:
        """What each row adds to those before it."""
        own = cost.of_prefixes(self.lengths) - cost.of_prefixes(self.shared)
        return own + cost.action * self.actions

    def runs(self, cost: Cost, budget: float, limit: float) -> list[Indices]:
        """The places of neighbouring rows, in runs that cost about `budget` each.

        The prefix that a cut goes through is computed on both sides of it. So a run ends where
        that wastes the least, and may grow up to `limit` to find such a place.
        """
        repeated = np.append(cost.of_prefixes(self.shared), 0)
        ends = np.append(0, self.own_costs(cost).cumsum())
        # Beyond this, any cut will do.
        enough = (1 + 1 / _MOST_REPEATED) * cost.of_prefixes(self.lengths).max(initial=0)
        reach = np.array([budget, max(budget, min(limit, enough))])
        runs, start = [], 0
        while start < len(self.numbers):
            origin = ends[start] - repeated[start]
            within, most = np.maximum(ends.searchsorted(origin + reach, "right") - 1 - start, 1)
            stops = slice(start + 1, start + 1 + most)
            count = _best_count(repeated[stops] / (ends[stops] - origin), within)
            runs.append(np.arange(start, start + count))
            start += count
        return runs


def _best_count(waste: NDArray[Any], within_budget: int) -> int:
    """How many rows a run takes. `waste[n]` is the share that a cut after n + 1 rows repeats."""
    acceptable = np.flatnonzero(waste <= _MOST_REPEATED)
    choices = waste[: max(within_budget, acceptable[0] + 1)] if len(acceptable) else waste
    return len(choices) - int(choices[::-1].argmin())


def _pairs(lengths: Indices) -> NDArray[Any]:
    return lengths * (lengths + 1) / 2
