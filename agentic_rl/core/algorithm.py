"""What the loop asks of a training method."""

from typing import Any, Protocol, TypeVar

from agentic_rl.core.episode import Group, Task

Metrics = dict[str, float]
_Roles = TypeVar("_Roles", contravariant=True)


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

    async def learn(self, groups: list[Group], roles: _Roles) -> Metrics: ...

    def state_dict(self) -> dict[str, Any]:
        """All that a resumed run needs, as JSON values."""
        ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...
