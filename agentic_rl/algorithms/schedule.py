"""The learning rate as a pure function of the step, so that a resume cannot disturb it."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class LrSchedule:
    peak: float
    total_steps: int
    warmup_steps: int = 0
    shape: Literal["constant", "linear", "cosine"] = "constant"
    floor: float = 0.0

    def at(self, step: int) -> float:
        """Steps count from 1. Neither the first step nor the last is wasted on a rate of zero."""
        if step <= self.warmup_steps:
            return self.peak * step / self.warmup_steps
        done = (step - 1 - self.warmup_steps) / (self.total_steps - self.warmup_steps)
        left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.floor + (self.peak - self.floor) * left[self.shape]
