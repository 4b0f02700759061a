"""Choosing each group's task: the order proposes one, and a task sampler has the last word."""

import json
import numbers
from collections import Counter, deque
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from agentic_rl.core.episode import Task
from agentic_rl.data.config import DataConfig
from agentic_rl.data.order import TaskMix, TaskOrder
from agentic_rl.data.sets import TaskSets
from agentic_rl.errors import UserError
from agentic_rl.runtime.load_object import load_class

_MOST_IDLE_PASSES = 10


class TaskSampler:
    """The base for `data.sampler`. A task is known by its index in `tasks`."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.tasks = tasks

    def choose(self, proposed: int) -> int | None:
        """Returns the task to run in this one's place, or None to go on to the next proposal."""
        return proposed

    def observe(self, index: int, rewards: list[float]) -> None:
        """Learns the rewards of a task's group, without those of its failed episodes."""

    def state_dict(self) -> dict[str, Any]:
        """Returns all that a resumed run needs, as JSON values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes back what `state_dict` gave."""


class SkipSolved(TaskSampler):
    """A solved task sits out some passes. It is then tried again, as the model may forget."""

    def __init__(self, tasks: Sequence[Task], passes: int, solved_reward: float) -> None:
        super().__init__(tasks)
        self._passes, self._solved_reward = passes, solved_reward
        self._passes_left: dict[int, int] = {}

    def choose(self, proposed: int) -> int | None:
        if (left := self._passes_left.pop(proposed, 0)) > 1:
            self._passes_left[proposed] = left - 1
        return None if left else proposed

    def observe(self, index: int, rewards: list[float]) -> None:
        if rewards and min(rewards) >= self._solved_reward:
            self._passes_left[index] = self._passes

    def state_dict(self) -> dict[str, Any]:
        return {"tasks": list(self._passes_left), "passes": list(self._passes_left.values())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        left = zip(state["tasks"], state["passes"], strict=True)
        self._passes_left = {index: min(passes, self._passes) for index, passes in left}


def open_task_sampler(config: DataConfig, tasks: Sequence[Task]) -> TaskSampler | None:
    if config.sampler:
        return load_class(config.sampler, "data.sampler", TaskSampler)(tasks)
    return (
        SkipSolved(tasks, config.skip_solved, config.solved_reward) if config.skip_solved else None
    )


class Draw(NamedTuple):
    position: int  # in the order; it numbers the group, and gives its seed
    task: int


class TaskDraws:
    """The tasks that a run trains on. They are chosen ahead of the step that takes them.

    One that is too long keeps its place in the order, so that the limit may change on a resume.
    """

    def __init__(
        self,
        tasks: TaskSets,
        config: DataConfig,
        seed: int,
        appended: Sequence[tuple[int, int]] = (),
        too_long: Collection[int] = (),
    ) -> None:
        self.tasks, self.too_long = tasks, too_long
        self._sampler = open_task_sampler(config, tasks)
        self._passes = _MOST_IDLE_PASSES + config.skip_solved
        self._order: TaskOrder | TaskMix = TaskOrder(
            tasks, seed if config.shuffle else None, appended
        )
        if tasks.weights:
            self._order = TaskMix(tasks, self._weights(), seed if config.shuffle else None)
        self._position = self._taken = 0  # after the last draw, and after the last one taken
        self._ahead: deque[Draw] = deque()  # chosen, and not yet taken
        self._given = 0  # of those
        self.skipped = 0  # by the sampler

    def next(self) -> Draw:
        if self._given == len(self._ahead):
            self._ahead.append(self._choose())
        self._given += 1
        return self._ahead[self._given - 1]

    def take(self) -> Draw:
        """Returns the oldest draw, which a resumed run will not have again."""
        self._given, self._taken = self._given - 1, self._ahead[0].position + 1
        return self._ahead.popleft()

    def observe(self, draw: Draw, rewards: list[float]) -> None:
        if self._sampler:
            self._sampler.observe(draw.task, rewards)

    @property
    def state(self) -> int | dict[str, Any]:
        """A position. A sampler cannot be asked twice, so with one, its choices are kept too."""
        if not self._sampler:
            return self._taken
        own = {type(self._sampler).__name__: self._sampler.state_dict()}
        try:
            state = json.dumps(
                {"position": self._position, "ahead": [*self._ahead], "sampler": own}
            )
        except (TypeError, ValueError) as error:
            raise UserError(f"data.sampler: state_dict must give JSON values: {error}") from error
        return json.loads(state)

    @state.setter
    def state(self, state: int | dict[str, Any]) -> None:
        self._position = self._taken = position_in(state)
        if isinstance(state, dict):
            self._ahead = deque(Draw(*draw) for draw in state["ahead"])
            if self._sampler and (name := type(self._sampler).__name__) in state["sampler"]:
                self._sampler.load_state_dict(state["sampler"][name])

    def _weights(self) -> list[float]:
        """A set is proposed more often for its tasks that are too long, and so keeps its share."""
        lost = Counter(map(self.tasks.set_of, self.too_long))
        sizes = [len(tasks) for _, tasks in self.tasks.sets]
        return [w * sizes[n] / (sizes[n] - lost[n]) for n, w in enumerate(self.tasks.weights)]

    def _choose(self) -> Draw:
        for _ in range(self._passes * len(self.tasks)):
            proposed, self._position = self._order.index(self._position), self._position + 1
            if proposed in self.too_long:
                continue
            chosen = self._sampler.choose(proposed) if self._sampler else proposed
            if chosen is not None and self._checked(chosen) not in self.too_long:
                return Draw(self._position - 1, int(chosen))
            self.skipped += 1
        raise UserError(f"data.sampler chose no task that fits in {self._passes} passes over them")

    def _checked(self, index: object) -> object:
        is_whole = isinstance(index, numbers.Integral) and not isinstance(index, bool)
        if not is_whole or int(index) not in range(len(self.tasks)):  # type: ignore[call-overload]
            raise UserError(
                f"data.sampler: choose must give None or an index below {len(self.tasks)}, "
                f"not {index!r:.60}"
            )
        return index


def position_in(state: int | dict[str, Any]) -> int:
    """Returns the first position that a `TaskDraws.state` has not yet decided."""
    return state["position"] if isinstance(state, dict) else state
