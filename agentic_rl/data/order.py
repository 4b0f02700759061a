"""The order in which a run meets its tasks."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from agentic_rl.core.episode import Task
from agentic_rl.core.seeds import derive_seed


class TaskOrder:
    """An endless sequence, epoch after epoch. A position in it is all that a resume needs."""

    def __init__(self, tasks: Sequence[Task], shuffle_seed: int | None) -> None:
        self._tasks = tasks
        self._seed = shuffle_seed
        self.per_epoch = len(tasks)

    def __getitem__(self, position: int) -> Task:
        epoch, index = divmod(position, len(self._tasks))
        if self._seed is not None:
            index = int(_permutation(len(self._tasks), self._seed, epoch)[index])
        return self._tasks[index]


@lru_cache(maxsize=1)
def _permutation(length: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng(derive_seed(seed, "shuffle", epoch)).permutation(length)
