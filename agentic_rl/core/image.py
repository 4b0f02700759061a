"""An image in a prompt."""

from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class Picture:
    """All that sampler and trainer need to see the same pixels."""

    png: bytes = field(repr=False)
    options: str  # for the model's processor, in JSON


class Sight(Protocol):
    """How a vision model turns a picture into tokens."""

    @property
    def mark_id(self) -> int:
        """What the chat template writes for one."""
        ...

    def ids(self, picture: Picture) -> list[int]:
        """What the model reads in place of that mark."""
        ...
