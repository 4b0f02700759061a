"""What policy-gradient methods share. They differ in how they estimate advantages."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from agentic_rl.algorithms.schedule import LrSchedule
from agentic_rl.algorithms.updates import PolicyUpdates
from agentic_rl.batching.rows import to_batch
from agentic_rl.core.algorithm import Algorithm, Metrics
from agentic_rl.core.batch import Batch
from agentic_rl.core.episode import Group
from agentic_rl.core.model import Roles


@dataclass
class GradientMethod(Algorithm[Roles]):
    updates: PolicyUpdates
    schedule: LrSchedule
    idle_steps: int = 0  # before the policy's first update, which is where its schedule starts
    steps_done: int = 0  # also the version of the policy's weights

    @abstractmethod
    async def estimate(
        self, batch: Batch, groups: list[Group], roles: Roles
    ) -> tuple[Tensor, Metrics]:
        """An advantage for each action token. The batch holds the groups' graded episodes.

        A method whose baseline is learned also updates it here.
        """

    async def learn(self, groups: list[Group], roles: Roles) -> Metrics:
        batch = to_batch([episode for group in groups for episode in group.graded])
        advantages, metrics = await self.estimate(batch, groups, roles)
        if self.steps_done >= self.idle_steps:
            batch = batch.with_columns(advantages=advantages)
            lr = self.schedule.at(self.steps_done + 1 - self.idle_steps)
            metrics |= await self.updates.run(batch, roles, lr, self.steps_done)
        else:
            metrics |= await self.updates.compare_only(batch, roles, self.steps_done)
        self.steps_done += 1
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return {"steps_done": self.steps_done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_done = state["steps_done"]
