"""A replay buffer, which is part of the checkpoint."""

import numpy as np
import torch
from torch import Tensor

from agentic_rl.embodied.config import AlgorithmConfig
from agentic_rl.embodied.spaces import Array, Arrays
from agentic_rl.embodied.transitions import Transitions

NOW, NEXT = "now/", "next/"  # before an observation's keys


def replay_rows(data: Transitions, keys: AlgorithmConfig) -> Arrays:
    """A row's `discounts` is 0 at a termination, and not at a time limit."""
    rewards, discounts = data.discounted(keys.gamma, keys.reward_level)
    seen = data.observations
    return {
        **{NOW + key: own for key, own in seen.items()},
        **{NEXT + key: data.following(own, data.finals[key]) for key, own in seen.items()},
        "actions": data.actions.clip(-1, 1),
        "rewards": (keys.reward_scale * rewards).astype(np.float32),
        "discounts": (discounts * ~data.terminated).astype(np.float32),
    }


class Replay:
    """A ring of the newest rows, on the host. Memory is only taken as it fills."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._added = capacity, 0
        self._columns: Arrays = {}

    def __len__(self) -> int:
        return min(self._added, self._capacity)

    def add(self, rows: Arrays) -> None:
        count = len(rows["rewards"])
        places = (self._added + np.arange(count))[-self._capacity :] % self._capacity
        for name, values in rows.items():
            if name not in self._columns:
                self._columns[name] = np.empty((self._capacity, *values.shape[1:]), values.dtype)
            self._columns[name][places] = values[-self._capacity :]
        self._added += count

    def rows(self, index: Array) -> Arrays:
        return {name: column[index] for name, column in self._columns.items()}

    def state(self) -> dict[str, Tensor]:
        columns = {name: torch.from_numpy(own[: len(self)]) for name, own in self._columns.items()}
        return columns | {"added": torch.tensor(self._added)}

    def load(self, state: dict[str, Tensor]) -> None:
        self._added, self._columns = 0, {}
        if added := int(state.pop("added")):
            self.add({name: own.numpy() for name, own in state.items()})
        self._added = added
