"""How the loop asks for episodes."""

import asyncio
from dataclasses import dataclass
from typing import Protocol

from agentic_rl.core.episode import Group, Task
from agentic_rl.core.sampling import SamplingSettings


@dataclass(frozen=True)
class GroupRequest:
    id: int
    task: Task
    size: int
    settings: SamplingSettings
    seed: int
    evaluation: bool = False


class Rollouts(Protocol):
    def start(self, requests: list[GroupRequest]) -> list[asyncio.Future[Group]]:
        """Begin all the requests, and return a future for each, in order."""
        ...
