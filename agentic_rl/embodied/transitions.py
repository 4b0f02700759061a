"""What a worker collects: a row for each decision, which is one chunk of actions."""

from dataclasses import dataclass, fields
from typing import Any, Literal

import numpy as np

from agentic_rl.core.episode import Group
from agentic_rl.embodied.spaces import Array, Arrays, joined


@dataclass(frozen=True)
class Transitions:
    """An environment's rows stand together, in order."""

    observations: Arrays  # [rows, ...]
    actions: Array  # [rows, chunk, action size], as they were executed
    draws: Array  # [rows, ...], from which the policy scores its sample again
    logprobs: Array  # [rows, chunk]
    rewards: Array  # [rows, chunk]
    executed: Array  # [rows, chunk]; false after the episode's end
    terminated: Array  # [rows]; false at a time limit
    intervened: Array  # [rows]
    version: Array  # [rows], of the weights that acted
    is_last: Array  # [rows]; true where an episode ends, or the collecting does
    finals: Arrays  # the observation after each of those rows

    def __len__(self) -> int:
        return len(self.rewards)

    @classmethod
    def join(cls, parts: list["Transitions"]) -> "Transitions":
        def column(name: str) -> Any:
            own = [getattr(part, name) for part in parts]
            return joined(own) if isinstance(own[0], dict) else np.concatenate(own)

        return parts[0] if len(parts) == 1 else cls(*(column(f.name) for f in fields(cls)))

    def following(self, own: Array, finals: Array) -> Array:
        """Given a value for each observation and each final one, returns each row's next."""
        result = np.roll(own, -1, axis=0)
        result[self.is_last] = finals
        return result

    def discounted(self, gamma: float, level: Literal["chunk", "action"]) -> tuple[Array, Array]:
        """Returns each row's reward, and the discount on all that follows it."""
        if level == "chunk":
            return self.rewards.sum(1), np.full(len(self), gamma)
        rewards = self.rewards @ gamma ** np.arange(self.rewards.shape[1])
        return rewards, gamma ** self.executed.sum(1)


@dataclass(frozen=True)
class Segment(Group):
    """One worker's part of a step, as the loop carries it: with the episodes that ended in it."""

    transitions: Transitions
