"""A feed for each stage, each with its own place in its own data."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from agentic_rl.core.episode import Group
from agentic_rl.core.rota import Rota
from agentic_rl.loop.feed import Feed


@dataclass
class StagedFeed:
    feeds: list[Feed]
    rota: Rota
    steps_taken: int = 0
    task_count = None

    @property
    def taken(self) -> Any:
        return [self.steps_taken, *(feed.taken for feed in self.feeds)]

    @taken.setter
    def taken(self, positions: Any) -> None:
        self.steps_taken, *own = positions
        for feed, position in zip(self.feeds, own, strict=True):
            feed.taken = position

    def admit(self, steps: int) -> None:
        coming = map(self.rota.stage_after, range(self.steps_taken, self.steps_taken + steps))
        for stage, count in Counter(coming).items():
            self.feeds[stage].admit(count)

    async def take(self) -> list[Group]:
        groups = await self.feeds[self.rota.stage_after(self.steps_taken)].take()
        self.steps_taken += 1
        return groups

    def close(self) -> None:
        for feed in self.feeds:
            feed.close()
