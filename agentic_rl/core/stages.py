"""Which of a run's stages a step belongs to."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate


@dataclass(frozen=True)
class StageSchedule:
    """Which stage each step belongs to. After the last stage, the first comes again."""

    steps: list[int]  # of each stage

    def stage_after(self, steps_done: int) -> int:
        return bisect_right(list(accumulate(self.steps)), steps_done % sum(self.steps))

    def steps_of(self, stage: int, steps_done: int) -> int:
        """How many of the steps done were this stage's."""
        cycles, rest = divmod(steps_done, sum(self.steps))
        begun = max(0, rest - sum(self.steps[:stage]))
        return cycles * self.steps[stage] + min(begun, self.steps[stage])
