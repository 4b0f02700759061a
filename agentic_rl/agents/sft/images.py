"""Putting a row's `images` into its messages."""

from collections.abc import Iterator
from typing import Any

from agentic_rl.agents.messages import as_parts, is_image
from agentic_rl.agents.sft.cells import given
from agentic_rl.core.episode import Message

_TAG = "<image>"


def place_images(messages: list[Message], images: list[Any]) -> None:
    """Each takes the place of an `<image>` tag or of an image part that has no source.

    With no such mark they all go before the first question, as in TRL.
    """
    parts = [list(_split(message["content"])) for message in messages]
    marks = [part for own in parts for part in own if _is_mark(part)]
    if not marks and (first := next((i for i, m in enumerate(messages) if _is_user(m)), -1)) >= 0:
        marks = [{"type": "image"} for _ in images]
        parts[first][:0] = marks
    if len(marks) != len(images):
        raise ValueError(f"it has {len(images)} image(s), and its messages mark {len(marks)}")
    for mark, image in zip(marks, images, strict=True):
        mark["image"] = image
    for message, own in zip(messages, parts, strict=True):
        if any(map(is_image, own)):
            message["content"] = own


def _split(content: str | list[Any]) -> Iterator[dict[str, Any]]:
    for part in as_parts(content):
        if is_image(part):
            yield dict(part)
            continue
        for index, text in enumerate(part["text"].split(_TAG)):
            yield from [{"type": "image"}] if index else ()
            yield from as_parts(text) if text else ()


def _is_mark(part: dict[str, Any]) -> bool:
    return is_image(part) and given(part, *part).keys() <= {"type", "index"}


def _is_user(message: Message) -> bool:
    return message["role"] == "user"
