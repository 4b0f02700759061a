"""A user's own functions, whose results are checked before they are trusted."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from agentic_rl.algorithms.losses import Objective
from agentic_rl.core.batch import Columns
from agentic_rl.core.model import TokenOutputs
from agentic_rl.errors import UserError


@dataclass(frozen=True)
class CustomObjective(Objective):
    function: Callable[[TokenOutputs, Columns], Tensor]

    def __call__(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        if columns.old_logprobs is None:
            columns = replace(columns, old_logprobs=outputs.logprobs.detach())
        loss = self.function(outputs, columns)
        if not isinstance(loss, Tensor) or loss.shape != outputs.logprobs.shape:
            raise UserError("algorithm.loss must return a tensor with a loss for each token")
        return loss

    def has_gradient(self, columns: Columns) -> Tensor:
        return torch.ones_like(columns.episode, dtype=torch.bool)


@dataclass(frozen=True)
class CustomAdvantage:
    function: Callable[[list[float]], Sequence[float]]

    def __call__(self, rewards: list[float]) -> list[float]:
        advantages = list(map(float, self.function(list(rewards))))
        if len(advantages) != len(rewards) or not all(map(math.isfinite, advantages)):
            raise UserError(
                f"algorithm.advantage must give a finite number for each reward; for {rewards} it "
                f"gave {advantages}"
            )
        return advantages
