"""The one form of a conversation that templates are given, from the many that callers write."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

from agentic_rl.core.episode import Message
from agentic_rl.runtime.redaction import redacted_prompt, secrets_in

THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")  # ours is the first
_ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url")
# Other formats keep content under these keys, where no template would look for it.
_UNREAD_KEYS = ("function_call", "refusal", "audio", "images", "videos")


def normalised(messages: Sequence[Message]) -> list[Message]:
    """The conversation in the form of `normalised_message`, with one leading system message.

    Secrets are hidden here, before any model reads them, so no token id ever spells one.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError(f"messages must be a non-empty list of messages, not {messages!r:.80}")
    plain = [normalised_message(message, f"messages[{i}]") for i, message in enumerate(messages)]
    if secrets_in("\n".join(map(_all_text, plain))):  # one search is far faster than one for each
        plain = redacted_prompt(plain)
    _order_results(plain)
    leading = list(itertools.takewhile(lambda message: message["role"] == "system", plain))
    if len(leading) < 2:
        return plain
    merged = leading[0] | {"content": joined([message["content"] for message in leading])}
    return [merged, *plain[len(leading) :]]


def normalised_message(message: Message, place: str) -> Message:
    """A copy whose role is system, user, assistant or tool, and whose content is a string.

    Content that holds an image stays a list of parts. An assistant's thought is under
    `reasoning_content`. Whatever cannot be kept raises a ValueError that names it.
    """
    if not isinstance(message, dict) or "role" not in message:
        raise ValueError(
            f"{place} must be a dict with a role, such as reply.message, not {message!r:.80}"
        )
    if (role := message["role"]) not in _ROLES:
        raise ValueError(f"{place} has the role {role!r:.40}; the roles are {', '.join(_ROLES)}")
    unread = _UNREAD_KEYS if role == "assistant" else (*_UNREAD_KEYS, "tool_calls", *THOUGHT_KEYS)
    if key := next(filter(message.get, unread), None):
        raise ValueError(f"{place}: the model would not see `{key}` in a {role} message")
    content, thoughts = _content(message, place)
    kept = {k: v for k, v in message.items() if v is not None and k not in (*unread, *THOUGHT_KEYS)}
    plain = kept | {"role": "system" if role == "developer" else role, "content": content}
    if not _are_calls(plain.get("tool_calls") or []):
        raise ValueError(
            f"{place}: `tool_calls` must be a list, each with a `function` and its `name`"
        )
    if not plain.get("tool_calls"):
        plain.pop("tool_calls", None)
    thoughts += filter(None, map(message.get, THOUGHT_KEYS))
    if not all(isinstance(thought, str) for thought in thoughts):
        raise ValueError(f"{place}: a thought must be text, not {thoughts!r:.80}")
    # Some servers give the same thought under two keys.
    thought = "\n".join(dict.fromkeys(thoughts))
    return plain | {"reasoning_content": thought} if thought else plain


def joined(contents: Sequence[str | list[Any]]) -> str | list[Any]:
    """Several messages' normalised content as one message's, with blank lines between."""
    parts = (part for content in contents if content for part in as_parts(content))
    return _merged(list(parts), "\n\n")


def as_parts(content: str | list[Any]) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _IMAGE_PARTS


def _all_text(message: Message) -> str:
    text = message["content"]
    if not isinstance(text, str):
        text = "\n".join(part["text"] for part in text if not is_image(part))
    return f"{text}\n{message.get('reasoning_content', '')}\n{message.get('tool_calls', '')}"


def _order_results(messages: list[Message]) -> None:
    """Sort tool results into the order of their calls, as most templates write no ids."""
    for start, message in enumerate(messages, 1):
        if len(calls := message.get("tool_calls", ())) > 1:
            places = {call.get("id"): place for place, call in enumerate(calls) if call.get("id")}
            following = messages[start : start + len(calls)]
            results = list(itertools.takewhile(lambda m: m["role"] == "tool", following))
            if len(places) == len(calls) and all(m.get("tool_call_id") in places for m in results):
                results.sort(key=lambda result: places[result["tool_call_id"]])
                messages[start : start + len(results)] = results


def _content(message: Message, place: str) -> tuple[str | list[Any], list[Any]]:
    """A message's content, and the thoughts that were among its parts."""
    role, content = message["role"], message.get("content")
    if isinstance(content, str):
        return content, []
    if content is None:
        says_nothing = "content" not in message and not any(
            map(message.get, ("tool_calls", *THOUGHT_KEYS))
        )
        if says_nothing or role not in ("assistant", "tool"):
            raise ValueError(f"{place} has no content; its keys are {', '.join(map(str, message))}")
        return "", []
    if role == "tool" and not _are_parts(content):  # a result that is data
        return json.dumps(content, ensure_ascii=False, default=str), []
    if not isinstance(content, list | tuple):
        raise ValueError(f"{place}: content must be text or a list of parts, not {content!r:.80}")
    return _from_parts(content, role, place)


def _from_parts(content: Sequence[Any], role: str, place: str) -> tuple[str | list[Any], list[Any]]:
    parts, thoughts = [], []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if isinstance(part, str):
            parts += as_parts(part)
        elif kind in _TEXT_PARTS and isinstance(part.get("text"), str):
            parts += as_parts(part["text"])
        elif kind in _IMAGE_PARTS:
            parts.append(part)
        elif kind in THOUGHT_KEYS and role == "assistant":
            thoughts.append(part.get(kind) or part.get("text", ""))
        else:
            raise ValueError(f"{place}: only text and images are supported, not {part!r:.80}")
    return _merged(parts, "\n"), thoughts


def _merged(parts: list[Any], separator: str) -> str | list[Any]:
    """The parts with each run of text made one, or just that text if there is no image."""
    if not any(map(is_image, parts)):
        return separator.join(part["text"] for part in parts)
    merged: list[Any] = []
    for are_images, group in itertools.groupby(parts, is_image):
        run = list(group)
        merged += run if are_images else as_parts(separator.join(part["text"] for part in run))
    return merged


def _are_parts(content: Any) -> bool:
    kinds = (*_TEXT_PARTS, *_IMAGE_PARTS)
    return isinstance(content, list | tuple) and any(
        isinstance(part, dict) and part.get("type") in kinds for part in content
    )


def _are_calls(calls: Any) -> bool:
    return isinstance(calls, list | tuple) and all(
        isinstance(call, dict)
        and isinstance(call.get("function"), dict)
        and isinstance(call["function"].get("name"), str)
        for call in calls
    )


def with_system_text(messages: list[Message], text: str) -> list[Message]:
    """The messages with `text` at the end of the system message, which is added if missing."""
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    if isinstance(first["content"], list):
        return [first | {"content": [*first["content"], {"type": "text", "text": text}]}, *rest]
    return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
