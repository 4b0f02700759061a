"""Several data sets as one sequence of tasks."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import Any

from agentic_rl.core.episode import Task
from agentic_rl.data.config import SetSpec
from agentic_rl.data.store import place_of


class TaskSets(Sequence[Task]):
    """The tasks of each set in turn."""

    def __init__(self, sets: Sequence[tuple[SetSpec, Sequence[Task]]] = ()) -> None:
        self.sets = list(sets)
        self.starts = [0, *accumulate(len(tasks) for _, tasks in sets)]

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(position := range(len(self))[index], range):
            return [self[each] for each in position]
        number = self.set_of(position)
        return self.sets[number][1][position - self.starts[number]]

    def __iter__(self) -> Iterator[Task]:
        return chain.from_iterable(tasks for _, tasks in self.sets)

    def __str__(self) -> str:
        return ", ".join(spec.source for spec, _ in self.sets)

    @property
    def weights(self) -> list[float]:
        """Each set's share of the draws. It is empty if the sets are pooled."""
        return [spec.weight for spec, _ in self.sets if spec.weight and len(self.sets) > 1]

    def set_of(self, index: int) -> int:
        return bisect_right(self.starts, index) - 1

    def name_of(self, index: int) -> str | None:
        """Returns the name of a task's set."""
        return self.sets[self.set_of(index)][0].name

    def place(self, index: int) -> str:
        spec, tasks = self.sets[number := self.set_of(index)]
        return place_of(tasks, index - self.starts[number], spec.source)
