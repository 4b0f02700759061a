"""A model as an algorithm sees it, with no trace of layout or sharding."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor

from agentic_rl.core.batch import Batch, Columns


class TokenOutputs(NamedTuple):
    """For each action token, at the temperature that sampled it."""

    logprobs: Tensor
    entropy: Tensor


class DistilledOutputs(NamedTuple):
    """For a batch that has a teacher's rows."""

    logprobs: Tensor
    entropy: Tensor
    divergence: Tensor  # Jensen and Shannon's, from the teacher


class ValueOutputs(NamedTuple):
    """For each action token, read at the position that predicts it."""

    values: Tensor


Outputs = TypeVar("Outputs")
_Given = TypeVar("_Given", contravariant=True)


@dataclass(frozen=True)
class Pass(Generic[Outputs]):
    """What a model computed for a batch, in the order of the batch's columns."""

    outputs: Outputs
    computed_tokens: int  # that went through the layers; a shared prefix counts once


class Loss(Protocol[_Given]):
    def __call__(self, outputs: _Given, columns: Columns) -> Tensor:
        """A loss for each token."""
        ...


def total_loss(loss: Loss[Outputs], outputs: Outputs, columns: Columns) -> Tensor:
    """A plain sum, so the parts of a batch add up to the whole however it is split."""
    assert columns.loss_weights is not None
    return loss(outputs, columns) @ columns.loss_weights


class Model(Protocol[Outputs]):
    async def score(self, batch: Batch) -> Pass[Outputs]: ...


class Stored(Protocol):
    async def save(self, folder: Path) -> None:
        """Write all that `load` needs for training to go on exactly."""
        ...

    async def load(self, folder: Path) -> None: ...


class Learners(Protocol):
    """What a run trains, as the loop sees it: models, or an experience library."""

    def trainable(self) -> Mapping[str, Stored]: ...

    async def export(self, folder: Path) -> None:
        """Write the run's result."""
        ...


class TrainableModel(Model[Outputs], Stored, Protocol):
    async def forward_backward(self, batch: Batch, loss: Loss[Outputs]) -> Pass[Outputs]:
        """Compute the gradient for the next `step`. An empty batch gives a zero gradient."""
        ...

    async def step(self, lr: float) -> float:
        """Apply the gradient, and return its norm before clipping.

        If that is not finite, the weights and the optimizer stay as they were.
        """
        ...

    async def export(self, folder: Path) -> None:
        """Write a Hugging Face model folder."""
        ...


@dataclass(frozen=True)
class Roles:
    policy: TrainableModel[TokenOutputs]
    reference: Model[TokenOutputs] | None = None
    critic: TrainableModel[ValueOutputs] | None = None
    teachers: Mapping[str, Model[TokenOutputs]] = field(default_factory=dict)

    def trainable(self) -> dict[str, TrainableModel[Any]]:
        return {"policy": self.policy} | ({"critic": self.critic} if self.critic else {})

    async def export(self, folder: Path) -> None:
        await self.policy.export(folder)
