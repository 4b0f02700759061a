"""A client's images, in the one form that the gateway passes on.

They must come in the request itself. A client cannot make the gateway read a file or fetch a URL.
"""

import base64
import io
from typing import Any

import PIL.Image

from agentic_rl.agents.branches import text_digest

_KINDS = ("image", "image_url", "input_image")
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")  # as the APIs take; Pillow runs a program for some others
_MOST_PIXELS = 2**25  # an 8K screen fits
_MOST_REMEMBERED = 2**16
_readable: set[bytes] = set()  # by digest, as each call of a conversation repeats its images


def checked_part(part: Any) -> Any:
    """Returns any API's image as OpenAI's `image_url` part, and another part as it is."""
    if not isinstance(part, dict) or part.get("type") not in _KINDS:
        return part
    url = part.get("image_url") or part.get("source")
    if isinstance(url, dict) and url.get("type") == "base64":
        url = f"data:{url.get('media_type')};base64,{url.get('data')}"
    elif isinstance(url, dict):
        url = url.get("url")
    if not isinstance(url, str) or not url.startswith("data:"):
        raise ValueError(f"an image must be in the request, as base64, not {part!r:.60}")
    _check_readable(url)
    return {"type": "image_url", "image_url": {"url": url}}


def _check_readable(url: str) -> None:
    if (digest := text_digest(url)) in _readable:
        return
    try:
        image = PIL.Image.open(
            io.BytesIO(base64.b64decode(url.partition(",")[2])), formats=_FORMATS
        )
        if image.width * image.height <= _MOST_PIXELS:  # a small file can hold gigabytes of them
            image.load()
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        raise ValueError(f"an image cannot be read as {' or '.join(_FORMATS)}: {error}") from error
    if image.width * image.height > _MOST_PIXELS:
        raise ValueError(
            f"an image of {image.width} x {image.height} has over {_MOST_PIXELS:,} pixels"
        )
    if len(_readable) >= _MOST_REMEMBERED:
        _readable.clear()
    _readable.add(digest)
