"""Who holds device memory, and how new weights reach the samplers."""

from contextlib import AbstractAsyncContextManager
from typing import Protocol

from agentic_rl.core.algorithm import Metrics


class Placement(Protocol):
    def training(self) -> AbstractAsyncContextManager[None]:
        """Inside this, the trainer has its devices."""
        ...

    async def publish(self, version: int) -> Metrics:
        """Give the samplers the policy's weights, and let them serve again."""
        ...
