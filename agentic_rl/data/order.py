"""The order in which a run meets its tasks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from agentic_rl.core.episode import Task
from agentic_rl.data.sets import TaskSets
from agentic_rl.runtime.seeds import derive_seed


@dataclass(frozen=True)
class Epoch:
    """One pass over the first `size` tasks, which takes the positions from `start` on."""

    number: int
    start: int
    size: int
    # For each time that tasks were appended during it: how many it had met, and its size till then.
    growth: tuple[tuple[int, int], ...] = ()

    def later(self, position: int) -> "Epoch":
        """The epoch that has this position, if no more tasks are appended."""
        if (passes := (position - self.start) // self.size) < 1:
            return self
        return Epoch(self.number + passes, self.start + passes * self.size, self.size)


class TaskOrder:
    """An endless sequence, epoch after epoch. A position in it is all that a resume needs.

    `appended` has each position at which tasks were added, with their count before that. They are
    shuffled into the rest of the epoch under way, so that it still meets every task once.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        shuffle_seed: int | None,
        appended: Sequence[tuple[int, int]] = (),
    ) -> None:
        self._tasks, self._seed = tasks, shuffle_seed
        self.per_epoch = len(tasks)
        self._shuffled: tuple[Epoch | None, NDArray[np.int64]] = None, np.empty(0, np.int64)
        sizes = [*(count for _, count in appended), len(tasks)]
        self._from = {0: (epoch := Epoch(0, 0, sizes[0]))}
        for (position, before), size in zip(appended, sizes[1:], strict=True):
            epoch = epoch.later(position - 1)  # one that has just ended goes on to the new tasks
            growth = (*epoch.growth, (position - epoch.start, before))
            self._from[position] = epoch = Epoch(epoch.number, epoch.start, size, growth)

    def __getitem__(self, position: int) -> Task:
        return self._tasks[self.index(position)]

    def index(self, position: int) -> int:
        epoch = self._epoch_at(position)
        index = position - epoch.start
        if self._seed is None:
            return index
        if self._shuffled[0] != epoch:
            self._shuffled = epoch, _permutation(epoch, self._seed)
        return int(self._shuffled[1][index])

    def epochs(self, positions: int) -> Iterator[Epoch]:
        """The epochs that begin within so many positions, each at its final size."""
        grown = {epoch.number: epoch for epoch in self._from.values()}
        start = 0
        while start < positions:
            epoch = self._epoch_at(start)
            yield (epoch := grown.get(epoch.number, epoch))
            start += epoch.size

    def first(self, count: int) -> "TaskOrder":
        """The order that the first `count` tasks would have alone."""
        return TaskOrder([self._tasks[index] for index in range(count)], self._seed)

    def _epoch_at(self, position: int) -> Epoch:
        return self._from[max(first for first in self._from if first <= position)].later(position)


class TaskMix:
    """Like a `TaskOrder`, for sets that each have their own, and take turns by weight.

    A set's k-th task is due at the time (k + 1/2) / weight, so any stretch has the right shares.
    """

    def __init__(self, tasks: TaskSets, weights: Sequence[float], shuffle_seed: int | None) -> None:
        self._starts, self._shares = tasks.starts, np.array(weights) / sum(weights)
        self._orders = [
            TaskOrder(own, None if shuffle_seed is None else derive_seed(shuffle_seed, "set", n))
            for n, (_, own) in enumerate(tasks.sets)
        ]

    def index(self, position: int) -> int:
        # From a time at which fewer tasks than this were due, as rounding adds under 1 a set.
        drawn = np.floor(max(0, position - len(self._shares)) * self._shares + 0.5 - 1e-6)
        while True:
            number = int(np.argmin((drawn + 0.5) / self._shares))
            if drawn.sum() == position:
                return self._starts[number] + self._orders[number].index(int(drawn[number]))
            drawn[number] += 1


def _permutation(epoch: Epoch, seed: int) -> NDArray[np.int64]:
    sizes = [*(before for _, before in epoch.growth), epoch.size]
    order = np.random.default_rng(derive_seed(seed, "shuffle", epoch.number)).permutation(sizes[0])
    for (met, before), size in zip(epoch.growth, sizes[1:], strict=True):
        order = np.concatenate([order, np.arange(before, size)])
        np.random.default_rng(derive_seed(seed, "appended", size)).shuffle(order[met:])
    return order
