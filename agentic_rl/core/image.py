"""An image in a prompt."""

from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class Image:
    """All that sampler and trainer need to see the same pixels."""

    png: bytes = field(repr=False)
    options: str  # for the model's processor, in JSON


class ImageTokenizer(Protocol):
    """How a vision model turns an image into tokens."""

    @property
    def mark_id(self) -> int:
        """What the chat template writes for one."""
        ...

    def ids(self, image: Image) -> list[int]:
        """What the model reads in place of that mark."""
        ...
