"""A short video of an episode, as an animated WebP, which browsers play and Pillow writes."""

import io
from collections.abc import Callable

from PIL import Image

from agentic_rl.embodied.spaces import Array

_MOST_FRAMES, _LONGEST_SIDE, _FRAME_MS = 100, 256, 60


class Video:
    """A long episode keeps ever fewer of its frames, and the others are not even rendered."""

    def __init__(self) -> None:
        self._frames: list[Image.Image] = []
        self._offered, self._stride = 0, 1

    def add(self, render: Callable[[], Array]) -> None:
        if self._offered % self._stride == 0:
            self._frames.append(frame := Image.fromarray(render()))
            frame.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        if len(self._frames) > _MOST_FRAMES:
            self._frames, self._stride = self._frames[::2], 2 * self._stride
        self._offered += 1

    def encoded(self) -> bytes:
        first, *rest = self._frames
        first.save(file := io.BytesIO(), "WEBP", append_images=rest, duration=_FRAME_MS, loop=0)
        return file.getvalue()
