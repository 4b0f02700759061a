"""A model as an algorithm sees it, with no trace of layout or sharding."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from torch import Tensor

from agentic_rl.core.batch import Batch, Columns


class TokenOutputs(NamedTuple):
    """For each action token, at the temperature that sampled it."""

    logprobs: Tensor
    entropy: Tensor


@dataclass(frozen=True)
class Pass:
    """What a model computed for a batch, in the order of the batch's columns."""

    outputs: TokenOutputs
    computed_tokens: int  # that went through the layers; a shared prefix counts once


class Loss(Protocol):
    def __call__(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        """A loss for each token."""
        ...


def total_loss(loss: Loss, outputs: TokenOutputs, columns: Columns) -> Tensor:
    """A plain sum, so the parts of a batch add up to the whole however it is split."""
    assert columns.loss_weights is not None
    return loss(outputs, columns) @ columns.loss_weights


class Model(Protocol):
    async def score(self, batch: Batch) -> Pass: ...


class TrainableModel(Model, Protocol):
    async def forward_backward(self, batch: Batch, loss: Loss) -> Pass:
        """Compute the gradient for the next `step`. An empty batch gives a zero gradient."""
        ...

    async def step(self, lr: float) -> float:
        """Apply the gradient, and return its norm before clipping."""
        ...

    async def save(self, folder: Path) -> None:
        """Write all that `load` needs for training to go on exactly."""
        ...

    async def load(self, folder: Path) -> None: ...

    async def export(self, folder: Path) -> None:
        """Write a Hugging Face model folder."""
        ...


@dataclass(frozen=True)
class Roles:
    policy: TrainableModel
    reference: Model | None = None
