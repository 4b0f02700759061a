"""Taking the images out of messages, and putting their tokens into a prompt."""

import base64
import io
import json
import os
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageOps

from agentic_rl.core.episode import Message
from agentic_rl.core.picture import Picture, Sight

_KINDS = ("image", "image_url")
_SOURCES = (*_KINDS, "url", "bytes", "path")


@dataclass(frozen=True)
class Vision:
    sight: Sight
    options: dict[str, Any]

    def separated(self, messages: list[Message]) -> tuple[list[Message], tuple[Picture, ...]]:
        """The messages with a bare mark for each image, and the images in order."""
        options = json.dumps(self.options, sort_keys=True)
        pictures: list[Picture] = []
        plain = []
        for message in messages:
            if isinstance(parts := message.get("content"), list):
                pictures += (Picture(_png(part), options) for part in parts if _is_image(part))
                marked = [{"type": "image"} if _is_image(part) else part for part in parts]
                message = message | {"content": marked}
            plain.append(message)
        return plain, tuple(pictures)

    def expanded(self, ids: list[int], pictures: tuple[Picture, ...]) -> list[int]:
        """With each mark replaced by its picture's tokens."""
        if (marks := ids.count(self.sight.mark_id)) != len(pictures):
            raise ValueError(
                f"the chat template marks {marks} image(s), and there are {len(pictures)}"
            )
        spans = map(self.sight.ids, pictures)
        return [each for id in ids for each in (next(spans) if id == self.sight.mark_id else [id])]


def has_images(messages: list[Message]) -> bool:
    lists = (m["content"] for m in messages if isinstance(m.get("content"), list))
    return any(_is_image(part) for parts in lists for part in parts)


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _KINDS


def _png(source: Any) -> bytes:
    """Upright, and on white: dropping transparency would leave a drawing black on black."""
    image = ImageOps.exif_transpose(_opened(source)).convert("RGBA")
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    flat.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def _opened(source: Any) -> Image.Image:
    while isinstance(source, dict):  # a message's part, or a cell of a hub data set
        source = next((source[key] for key in _SOURCES if source.get(key) is not None), None)
    if isinstance(source, str) and source.startswith("data:"):
        source = base64.b64decode(source.partition(",")[2])
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, bytes):
        return Image.open(io.BytesIO(source))
    if isinstance(source, str | os.PathLike) and "://" not in str(source):
        return Image.open(source)
    raise TypeError(f"an image is a PIL image, a path, bytes or a data URL, not {source!r:.80}")
