"""Where a served model's completions wait for their feedback."""

from typing import Literal, Protocol

from agentic_rl.core.episode import Episode

Verdict = Literal["kept", "unknown", "conflict"]


class FeedbackLog(Protocol):
    """`add` and `rate` return only once their record is on disk."""

    async def opened(self) -> None:
        """Waits until the samplers have the weights that the run resumes from."""
        ...

    async def add(self, id: str, episode: Episode) -> None: ...

    async def rate(self, id: str, reward: float) -> Verdict:
        """The same feedback may be sent again."""
        ...
