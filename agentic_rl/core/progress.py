"""What the loop tells whoever is watching."""

from typing import Protocol

from agentic_rl.core.algorithm import Metrics


class Progress(Protocol):
    def phase(self, name: str) -> None: ...

    def step_done(self, step: int, metrics: Metrics) -> None: ...

    def warn(self, message: str) -> None: ...
