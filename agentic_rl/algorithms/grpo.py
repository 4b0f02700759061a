"""GRPO: each episode is measured against the others on the same task (arXiv 2402.03300)."""

from dataclasses import dataclass
from typing import Any

import torch

from agentic_rl.algorithms.advantages import group_advantages
from agentic_rl.algorithms.schedule import LrSchedule
from agentic_rl.algorithms.updates import PolicyUpdates
from agentic_rl.batching.rows import to_batch
from agentic_rl.core.algorithm import Algorithm, Metrics
from agentic_rl.core.episode import Group
from agentic_rl.core.model import Roles


@dataclass
class Grpo(Algorithm):
    updates: PolicyUpdates
    schedule: LrSchedule
    divide_by_std: bool = True
    steps_done: int = 0

    async def learn(self, groups: list[Group], roles: Roles) -> Metrics:
        batch = to_batch([episode for group in groups for episode in group.graded])
        advantages = [
            advantage
            for group in groups
            for advantage in group_advantages(group.rewards, divide_by_std=self.divide_by_std)
        ]
        batch = batch.with_columns(advantages=torch.tensor(advantages)[batch.columns.episode])
        self.steps_done += 1
        return await self.updates.run(batch, roles, self.schedule.at(self.steps_done))

    def state_dict(self) -> dict[str, Any]:
        return {"steps_done": self.steps_done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_done = state["steps_done"]
