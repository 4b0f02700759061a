"""Taking the images out of messages, and putting their tokens into a prompt."""

import base64
import hashlib
import io
import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import PIL.Image
from PIL import ExifTags, ImageOps

from agentic_rl.agents.messages import is_image
from agentic_rl.core.episode import Message
from agentic_rl.core.sampling import Image, ImageTokenizer

_SOURCES = ("image", "image_url", "url", "bytes", "path")
_Source = PIL.Image.Image | bytes | str  # the text is a data URL


@dataclass(frozen=True)
class Vision:
    """Turns images into tokens. Calls repeat images, so it caches those that an episode holds."""

    tokenizer: ImageTokenizer
    options: dict[str, Any]

    def separated(self, messages: list[Message]) -> tuple[list[Message], tuple[Image, ...]]:
        """The messages with a bare mark for each image, and the images in order."""
        images: list[Image] = []
        plain = []
        for message in messages:
            if isinstance(parts := message.get("content"), list):
                images += (self._image(part) for part in parts if is_image(part))
                marked = [{"type": "image"} if is_image(part) else part for part in parts]
                message = message | {"content": marked}
            plain.append(message)
        return plain, tuple(images)

    def expanded(self, ids: list[int], images: tuple[Image, ...]) -> list[int]:
        """The ids, with each mark replaced by its image's tokens."""
        if (marks := ids.count(self.tokenizer.mark_id)) != len(images):
            raise ValueError(
                f"the chat template marks {marks} image(s), and there are {len(images)}"
            )
        spans = map(self._ids, images)
        return [
            each for id in ids for each in (next(spans) if id == self.tokenizer.mark_id else [id])
        ]

    def _image(self, part: dict[str, Any]) -> Image:
        source = _source(part)
        if not (image := self._by_digest.get(digest := _digest(source))):
            image = Image(_png(source), json.dumps(self.options, sort_keys=True))
            self._by_digest[digest] = image
        return image

    def _ids(self, image: Image) -> list[int]:
        if not (ids := self._ids_by_image.get(image)):
            ids = self._ids_by_image[image] = self.tokenizer.ids(image)
        return ids

    @cached_property
    def _by_digest(self) -> WeakValueDictionary[bytes, Image]:
        return WeakValueDictionary()

    @cached_property
    def _ids_by_image(self) -> WeakKeyDictionary[Image, list[int]]:
        return WeakKeyDictionary()


def has_images(messages: list[Message]) -> bool:
    lists = (m["content"] for m in messages if isinstance(m.get("content"), list))
    return any(is_image(part) for parts in lists for part in parts)


def _png(source: _Source) -> bytes:
    """The image as an upright PNG on white, or a transparent drawing would be black on black."""
    if isinstance(source, str):
        source = base64.b64decode(source.partition(",")[2])
    if isinstance(source, bytes):
        source = PIL.Image.open(io.BytesIO(source))
    image = ImageOps.exif_transpose(source).convert("RGBA")
    white = PIL.Image.new("RGBA", image.size, "white")
    flat = PIL.Image.alpha_composite(white, image).convert("RGB")
    flat.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def _source(source: Any) -> _Source:
    while isinstance(source, dict):  # a message's part, or a cell of a hub data set
        source = next((source[key] for key in _SOURCES if source.get(key) is not None), None)
    is_url = isinstance(source, str) and source.startswith("data:")
    if is_url or isinstance(source, PIL.Image.Image | bytes):
        return source
    if isinstance(source, str | os.PathLike) and "://" not in str(source):
        return Path(source).read_bytes()
    raise TypeError(f"an image is a PIL image, a path, bytes or a data URL, not {source!r:.80}")


def _digest(source: _Source) -> bytes:
    """A hash of the contents, as an agent may change an image or its file between calls."""
    if not isinstance(source, PIL.Image.Image):
        return hashlib.sha256(source.encode() if isinstance(source, str) else source).digest()
    digest = hashlib.sha256(source.tobytes())
    colours = source.mode, source.getpalette(None), source.info.get("transparency")
    shape = source.size, source.getexif().get(ExifTags.Base.Orientation)
    digest.update(repr((colours, shape)).encode())
    return digest.digest()
