"""A model as an algorithm sees it, with no trace of layout or sharding."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, NoReturn, Protocol, TypeVar

from torch import Tensor

from agentic_rl.core.batch import Batch, Columns
from agentic_rl.core.episode import POLICY
from agentic_rl.errors import UserError

REFERENCE = "reference"  # the role of the starting model
OTHERS_FOLDER = "roles"  # in an export: it has a folder for each other model that was trained


def role_of(model: str, role: str = POLICY) -> str:
    """The trainer's name for what a method calls `role`, when it trains this sampled model."""
    if model == POLICY:
        return role
    return f"roles.{model}" + ("" if role == POLICY else f".{role}")


class TokenOutputs(NamedTuple):
    """A policy's outputs, each [action tokens], at the temperature that sampled the token."""

    logprobs: Tensor
    entropy: Tensor


class DistilledOutputs(NamedTuple):
    """A policy's outputs, each [action tokens], for a batch that has a teacher's rows."""

    logprobs: Tensor
    entropy: Tensor
    divergence: Tensor  # Jensen and Shannon's, from the teacher


class ValueOutputs(NamedTuple):
    """A critic's outputs, [action tokens], each read at the position that predicts the token."""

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
    return loss(outputs, columns) @ columns.loss_weights


class Model(Protocol[Outputs]):
    async def score(self, batch: Batch) -> Pass[Outputs]: ...


class Stored(Protocol):
    async def save(self, folder: Path) -> None:
        """Write all that `load` needs for training to go on exactly."""
        ...

    async def load(self, folder: Path) -> None: ...


class PendingSave(Protocol):
    async def wait_quietly(self) -> None:
        """Returns once the writing has ended, however. The run is doing other work meanwhile."""
        ...

    async def finish(self) -> None:
        """Waits for the writing as work that must make progress, and completes the folder."""
        ...


class StoredInBackground(ABC):
    """A `Stored` that can go on training while it is written."""

    @abstractmethod
    async def begin_save(self, folder: Path) -> PendingSave:
        """Once it returns, nothing can change what will be written."""


class Learners(Protocol):
    """What a run trains, as the loop sees it: models, or an experience library."""

    def trainable(self) -> Mapping[str, Stored]: ...

    async def export(self, folder: Path) -> None:
        """Write the run's result."""
        ...


class TrainableModel(Model[Outputs], Stored, Protocol):
    async def forward_backward(self, batch: Batch, loss: Loss[Outputs]) -> Pass[Outputs]:
        """Adds to the gradient that the next `step` applies. An empty batch adds zero."""
        ...

    async def step(self, lr: float, denominator: float = 1.0) -> float:
        """Applies the summed gradient over `denominator`, and returns its norm before clipping.

        If that is not finite, the weights and the optimizer stay as they were.
        """
        ...

    async def export(self, folder: Path) -> None:
        """Write a Hugging Face model folder."""
        ...


class Roles(dict[str, TrainableModel[Any]]):
    """A run's models by role. Those that are `frozen` can only score.

    `others` names the models beside the policy that are sampled from and trained.
    """

    def __init__(
        self, models: Mapping[str, Any], frozen: Collection[str] = (), others: Collection[str] = ()
    ) -> None:
        super().__init__(models)
        self._frozen, self._others = frozen, others

    def __missing__(self, role: str) -> NoReturn:
        raise UserError(f"the method uses a {role} model, for which its `models` does not ask")

    @property
    def policy(self) -> TrainableModel[TokenOutputs]:
        return self[POLICY]

    def trainable(self) -> dict[str, TrainableModel[Any]]:
        return {role: model for role, model in self.items() if role not in self._frozen}

    async def export(self, folder: Path) -> None:
        await self.policy.export(folder)
        for name in self._others:
            await self[role_of(name)].export(folder / OTHERS_FOLDER / name)
