"""Where a served model's completions wait for their feedback."""

from typing import Literal, Protocol

from agentic_rl.core.episode import Episode

Verdict = Literal["kept", "unknown", "conflict", "backlog"]


class FeedbackLog(Protocol):
    """`add` and `rate` return only once their record is on disk."""

    async def opened(self) -> None:
        """Waits until the run has resumed: its samplers have the weights, and this its position."""
        ...

    async def add(self, id: str, episode: Episode) -> None: ...

    async def rate(self, id: str, reward: float) -> Verdict:
        """The same feedback may be sent again. Only what is "kept" will be trained."""
        ...
