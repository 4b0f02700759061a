"""How the loop asks for episodes."""

import asyncio
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from agentic_rl.core.episode import Failure, Group, Task
from agentic_rl.core.sampling import SamplingSettings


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

    def episode_id(self, member: int) -> EpisodeId:
        return EpisodeId(self.evaluation, self.id, self.first_member + member)


class Rollouts(Protocol):
    def start(self, requests: list[GroupRequest]) -> list[asyncio.Future[Group]]:
        """Begin all the requests, and return a future for each, in order."""
        ...
