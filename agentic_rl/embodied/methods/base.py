"""What the methods share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from agentic_rl.algorithms.updates import LrSchedule
from agentic_rl.core.loop import Metrics
from agentic_rl.embodied.config import EmbodiedConfig
from agentic_rl.embodied.controller import Controller
from agentic_rl.embodied.optimizer import Adam, Ranks
from agentic_rl.embodied.policies.base import Observations
from agentic_rl.embodied.spaces import Array, Arrays
from agentic_rl.embodied.transitions import Transitions
from agentic_rl.errors import UserError


class Stateful(Protocol):
    def state(self) -> dict[str, Tensor]: ...

    def load(self, state: dict[str, Tensor]) -> None: ...


class Method(ABC):
    def __init__(self, config: EmbodiedConfig, controller: Controller, ranks: Ranks) -> None:
        self.config, self.keys, self.ranks = config, config.algorithm, ranks
        self.controller, self.policy = controller, controller.policy
        trained = [(name, p) for name, p in self.policy.named_parameters() if p.requires_grad]
        if wrong := [name for name, p in trained if p.dtype != torch.float32]:
            raise UserError(f"policy.path: {wrong[0]} is trained, so it must be float32")
        self.critic_parameters = [p for name, p in trained if name.startswith("critic.")]
        if not (own := [p for name, p in trained if not name.startswith("critic.")]):
            raise UserError("policy.path: the policy has no parameter to train")
        self.adam = Adam(own, ranks, config.trainer.max_grad_norm)
        self.stored: dict[str, Stateful] = {"adam": self.adam}  # each in a file of that name

    @abstractmethod
    def learn(self, step: int, data: Transitions | None, generator: torch.Generator) -> Metrics:
        """`generator` draws the same on every rank."""

    def learning_rates(self, step: int) -> tuple[float, float]:
        """Returns the policy's and the critic's. Their schedule begins after any cloning."""
        keys, first = self.config.trainer, self.config.demonstrations.cloning_steps
        share = LrSchedule(1.0, self.config.run.steps - first, 0, keys.lr_schedule).at(step - first)
        return share * keys.lr, share * (keys.lr if keys.critic_lr == "auto" else keys.critic_lr)

    def tensor(self, array: Array) -> Tensor:
        dtype = torch.float32 if array.dtype.kind == "f" else None
        return torch.tensor(array, dtype=dtype, device=self.controller.device)

    def inputs(self, seen: Arrays, rows: Tensor) -> Observations:
        """Only these rows go to the device, as a step's images may not fit there."""
        index = rows.numpy()
        return self.controller.inputs({key: own[index] for key, own in seen.items()})

    @torch.no_grad()
    def for_all(self, shape: tuple[int, ...], of_rows: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns a value for every row, of which each rank has computed its share."""
        result = torch.zeros(shape, device=self.controller.device)
        for rows in self.ranks.micro_batches(torch.arange(shape[0])):
            if (own := of_rows(rows)).shape != (wanted := (len(rows), *shape[1:])):
                raise UserError(
                    f"policy.path: score() or value() gave the shape {tuple(own.shape)}, "
                    f"not {wanted}"
                )
            result[rows] = own
        return self.ranks.add_up(result)

    def means(self, names: tuple[str, ...], terms: list[Tensor], updates: int) -> Metrics:
        """`terms` are this rank's shares of each update's figures, each of shape [names]."""
        zeros = torch.zeros(len(names), device=self.controller.device)
        sums = self.ranks.add_up(torch.stack([zeros, *terms]).sum(0))
        return dict(zip(names, (sums / updates).tolist(), strict=True))
