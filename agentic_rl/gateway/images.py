"""A client's images, in the one form that the gateway passes on.

They must come in the request itself. A client cannot make the gateway read a file or fetch a URL.
"""

import base64
import functools
import io
from typing import Any

import PIL.Image

_KINDS = ("image", "image_url", "input_image")
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")  # as the APIs take; Pillow runs a program for some others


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


@functools.lru_cache(maxsize=16)  # each call of a conversation repeats its images
def _check_readable(url: str) -> None:
    try:
        PIL.Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])), formats=_FORMATS).load()
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        raise ValueError(f"an image cannot be read as {' or '.join(_FORMATS)}: {error}") from error
