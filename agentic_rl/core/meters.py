"""What the devices did during a step, as the loop sees it."""

from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Literal

from agentic_rl.core.algorithm import Metrics


class Meters:
    """This base measures nothing, as suits a run that has no devices."""

    def during(
        self, phase: Literal["rollout", "train"], step: int
    ) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    def read(self, tokens_per_s: float) -> Metrics:
        """The readings since the last call. `tokens_per_s` is the step's, on all devices."""
        return {}
