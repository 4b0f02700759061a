"""What each hub's adapter provides."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable
from itertools import count
from typing import Any

from agentic_rl.agents.chat import Chat
from agentic_rl.core.episode import Message, Task
from agentic_rl.hubs.config import HubConfig
from agentic_rl.hubs.program import Program
from agentic_rl.runtime.log import logger
from agentic_rl.runtime.seeds import derive_seed

# Tasks, each after its key. Two tasks with one key are the same task to the model.
KeyedTasks = AsyncGenerator[tuple[str, Task], None]
_PROBED_SEEDS = 16


class Environment(ABC):
    """One environment of a hub, as the driver or one rollout worker has it open."""

    is_endless = True  # whether `tasks` is
    _has_warned = False

    def __init__(self, config: HubConfig) -> None:
        self.config, self.program = config, Program(config)

    async def open(self) -> None:
        await self.program.start()

    async def close(self) -> None:
        await self.program.stop()

    @abstractmethod
    def tasks(self) -> KeyedTasks:
        """Yields the tasks in an order that depends only on the config."""

    @abstractmethod
    async def solve(self, task: Task, chat: Chat) -> Any:
        """Runs an episode, and returns its reward."""

    async def seeded_tasks(
        self, start: Callable[[int], Awaitable[str]], **columns: Any
    ) -> KeyedTasks:
        """Yields a task for each seed. Its key is how its episode starts."""
        seeds = list(map(self._task_seed, range(_PROBED_SEEDS)))
        doubt = _doubt([await start(seed) for seed in seeds], [await start(seed) for seed in seeds])
        if doubt and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"hub.env: {self.config.env} {doubt}. Held-out tasks have only seeds of their own"
            )
        for seed in map(self._task_seed, count()):
            yield str(seed) if doubt else await start(seed), {**columns, "seed": seed}

    def _task_seed(self, number: int) -> int:
        """It has 31 bits, as many environments pass it on to NumPy or to C."""
        return derive_seed(self.config.seed, "hub", number) % 2**31

    def opening(self, usual: str = "") -> list[Message]:
        prompt = usual if self.config.system_prompt is None else self.config.system_prompt
        return [{"role": "system", "content": prompt}] if prompt else []


def _doubt(starts: list[str], again: list[str]) -> str | None:
    """Why starts cannot tell tasks apart, given those of some seeds, twice over."""
    if starts != again:
        return (
            "starts differently each time with one seed, so a group's episodes may get different "
            "tasks, and a run may not repeat"
        )
    if len(set(starts)) == 1:
        return "starts alike with every seed, so its tasks may all be the same"
    return None
