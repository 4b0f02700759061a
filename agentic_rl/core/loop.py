"""The protocols through which the loop reaches the devices and reports its progress."""

from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Literal, Protocol

from agentic_rl.core.algorithm import Metrics


class Placement(Protocol):
    def training(self) -> AbstractAsyncContextManager[None]:
        """Inside this, the trainer has its devices."""
        ...

    async def publish(self, version: int) -> Metrics:
        """Give the samplers the policy's weights, and let them serve again."""
        ...


class Meters:
    """This base measures nothing, as suits a run that has no devices."""

    def during(
        self, phase: Literal["rollout", "train"], step: int
    ) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    def read(self, tokens_per_s: float) -> Metrics:
        """The readings since the last call. `tokens_per_s` is the step's, on all devices."""
        return {}


class Progress(Protocol):
    def phase(self, name: str) -> None: ...

    def step_done(self, step: int, metrics: Metrics) -> None: ...
