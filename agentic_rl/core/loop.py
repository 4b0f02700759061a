"""What the loop asks of the other parts: episodes, a method, the devices, and progress."""

import asyncio
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar

from agentic_rl.core.episode import POLICY, Failure, Group, Task
from agentic_rl.core.sampling import SamplingSettings

if TYPE_CHECKING:  # numpy is slow to import, and most importers only want `Metrics`
    from agentic_rl.core.advantages import Advantages

Metrics = dict[str, float]
_Roles = TypeVar("_Roles", contravariant=True)


def of_model(model: str, metrics: Metrics) -> Metrics:
    """The policy's figures keep their names, and another model's go under `models/NAME/`."""
    return metrics if model == POLICY else {f"models/{model}/{k}": v for k, v in metrics.items()}


def by_model(metrics: Metrics, key: str) -> dict[str, float]:
    """Each model's figure of that name, as `of_model` has put them."""
    parts = ((name.split("/", 2), value) for name, value in metrics.items())
    others = {own[1]: value for own, value in parts if own[::2] == ["models", key]}
    return ({POLICY: metrics[key]} if key in metrics else {}) | others


@dataclass(frozen=True)
class Learned:
    metrics: Metrics
    advantages: "Advantages | None" = None  # None for a method that trains no tokens

    def with_metrics(self, more: Metrics) -> "Learned":
        return replace(self, metrics=self.metrics | more)


class Algorithm(Protocol[_Roles]):
    def prepare(self, task: Task) -> Task:
        """The training task as the agent should get it."""
        return task

    def review(self, group: Group) -> Group:
        """The finished group as it should be logged and learned from."""
        return group

    def wants(self, group: Group) -> bool:
        """Whether a group is worth training on. If not, another may be drawn; `learn` gets both."""
        return True

    async def accumulate(self, groups: dict[int, Group], roles: _Roles) -> None:
        """Adds up the gradient of some of a step's groups, given by their places in the step.

        In a streamed step, it has had each group once before `learn` gets them all.
        """
        raise NotImplementedError

    async def learn(self, groups: list[Group], roles: _Roles) -> Learned:
        """Learns from a step's groups.

        The result's advantages number the episodes through all the groups, failed ones included.
        """
        ...

    def state_dict(self) -> dict[str, Any]:
        """All that a resumed run needs, as JSON values."""
        ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Placement(Protocol):
    def training(self) -> AbstractAsyncContextManager[None]:
        """Inside this, the trainer has its devices."""
        ...

    def accumulating(self) -> AbstractAsyncContextManager[None]:
        """As `training`, while the step is still being sampled. No weight changes inside it."""
        return self.training()

    async def publish(self, version: int) -> Metrics:
        """Give the samplers the policy's weights, and let them serve again."""
        ...


class Meters:
    """Measures the use of devices in each phase.

    This base measures nothing, for a run with none.
    """

    def during(
        self, phase: Literal["rollout", "train"], step: int
    ) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    def read(self, step: Metrics) -> Metrics:
        """Returns the readings since the last call, given the step's other figures."""
        return {}


class Progress(Protocol):
    def phase(self, name: str) -> None: ...

    def step_done(self, step: int, metrics: Metrics) -> None: ...


class EpisodeId(NamedTuple):
    evaluation: bool
    group: int
    member: int


@dataclass(frozen=True)
class GroupRequest:
    id: int
    task: Task
    size: int
    settings: SamplingSettings
    seed: int
    evaluation: bool = False
    failed_members: dict[int, Failure] = field(default_factory=dict)  # not to be run again
    first_member: int = 0  # above 0 to run a later member again, with its own seed
    step: int = 0  # that it is sampled for; in an evaluation, the last that the weights have had

    def episode_id(self, member: int) -> EpisodeId:
        return EpisodeId(self.evaluation, self.id, self.first_member + member)


class Rollouts(Protocol):
    def start(self, requests: list[GroupRequest]) -> list[asyncio.Future[Group]]:
        """Begin all the requests, and return a future for each, in order."""
        ...
