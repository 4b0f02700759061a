"""What the loop asks of a training method."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from agentic_rl.core.episode import Group, Task

if TYPE_CHECKING:  # numpy is slow to import, and most importers only want `Metrics`
    from agentic_rl.core.advantages import Advantages

Metrics = dict[str, float]
_Roles = TypeVar("_Roles", contravariant=True)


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
        """If not, another may be drawn as well. `learn` gets both."""
        return True

    async def learn(self, groups: list[Group], roles: _Roles) -> Learned:
        """Its advantages number the episodes through all the groups, failed ones included."""
        ...

    def state_dict(self) -> dict[str, Any]:
        """All that a resumed run needs, as JSON values."""
        ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...
