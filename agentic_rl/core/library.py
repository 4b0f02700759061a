"""An experience library: what is learned when the weights cannot be changed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from agentic_rl.core.episode import Message
from agentic_rl.core.model import Stored

Lessons = dict[str, str]  # by id


class Library(Stored, Protocol):
    lessons: Lessons

    def finish_step(self, step: int, lessons: Lessons, workings: dict[str, Any]) -> None:
        """Take the step's new lessons, and keep what led to them for the user to read."""
        ...


class Opinion(NamedTuple):
    text: str
    tokens: int  # read and written
    flaw: str | None = None  # why it is not a whole reply
    is_refused: bool = False  # by the API


class Reviewer(Protocol):
    async def __call__(self, messages: list[Message], seed: int) -> Opinion:
        """The model, without its library."""
        ...


@dataclass(frozen=True)
class LibraryRoles:
    library: Library
    reviewer: Reviewer

    def trainable(self) -> dict[str, Stored]:
        return {"library": self.library}

    async def export(self, folder: Path) -> None:
        await self.library.save(folder)
