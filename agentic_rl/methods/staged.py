"""Several methods that take turns at the same policy."""

from dataclasses import dataclass
from typing import Any

from agentic_rl.core.episode import Group
from agentic_rl.core.loop import Algorithm, Learned
from agentic_rl.core.model import Roles
from agentic_rl.core.stages import StageSchedule
from agentic_rl.methods.base import GradientMethod


@dataclass
class Staged(Algorithm[Roles]):
    methods: list[GradientMethod]
    stage_schedule: StageSchedule
    steps_done: int = 0

    async def accumulate(self, groups: dict[int, Group], roles: Roles) -> None:
        await self.methods[self._enter_stage()].accumulate(groups, roles)

    async def learn(self, groups: list[Group], roles: Roles) -> Learned:
        learned = await self.methods[stage := self._enter_stage()].learn(groups, roles)
        self.steps_done += 1
        return learned.with_metrics({"stage": stage})

    def state_dict(self) -> dict[str, Any]:
        return {"steps_done": self.steps_done, "stages": [m.state_dict() for m in self.methods]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_done = state["steps_done"]
        for method, own in zip(self.methods, state["stages"], strict=True):
            method.load_state_dict(own)

    def _enter_stage(self) -> int:
        """Returns the next step's stage, whose method then knows how far the run is."""
        method = self.methods[stage := self.stage_schedule.stage_after(self.steps_done)]
        method.steps_done = self.steps_done
        method.steps_of_other_stages = self.steps_done - self.stage_schedule.steps_of(
            stage, self.steps_done
        )
        return stage
