"""A saved episode as the page shows it."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agentic_rl.core.spans import Part, Span, length_of
from agentic_rl.report.curves import finite
from agentic_rl.report.episodes import repeat_note
from agentic_rl.report.spelling import Speller
from agentic_rl.runtime.redaction import redacted, redacted_error

Saved = dict[str, Any]
Trained = dict[int, NDArray[np.float32]]  # by turn

# What follows a thought: a family's closing mark, or the end of a reply that was cut off.
_THOUGHT_END = re.compile(r"\s*(?:(?:<[^<>\s]+>|\[/\w+\]|◁[^◁▷\s]+▷)\s*|\Z)")
_THOUGHT_TAIL = 200  # characters; its start may have been given, not sampled


def card(episode: Saved, trained: Trained, speller: Speller | None) -> dict[str, Any]:
    """The page's data for an episode, with secrets hidden: the first release saved them."""
    failure, roles = episode.get("failure"), episode.get("role_rewards")
    metrics = {} if episode["turns"] else episode.get("metrics", {})  # all an embodied one has
    return {
        "status": str(episode["status"]),
        "reward": finite(episode["reward"]),
        "parts": {name: finite(part) for name, part in episode.get("reward_parts", {}).items()},
        **({"roles": {role: finite(own) for role, own in roles.items()}} if roles else {}),
        **({"metrics": {name: finite(own) for name, own in metrics.items()}} if metrics else {}),
        "overflowed": bool(episode.get("overflowed")),
        "failure": failure and {k: redacted_error(str(failure[k])) for k in ("cause", "detail")},
        "messages": redacted(_messages(episode)),
        "turns": [_turn(turn, trained.get(n), speller) for n, turn in enumerate(_turns(episode))],
    }


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _turns(episode: Saved) -> Iterator[Saved]:
    """The turns, each with its `context` in parts. From format 2, an image is shown only once."""
    if (version := episode.get("format_version", 1)) not in (1, 2, 3):
        raise ValueError(f"it has format {version!r}; upgrade agentic_rl to read it")
    unseen = dict(enumerate(episode.get("pictures", ())))
    for turn in episode["turns"]:
        if version == 1:
            yield turn | {"context": [turn["context_ids"]]}
        else:
            parts = [Span(**part) if isinstance(part, dict) else part for part in turn["context"]]
            images = [unseen.pop(number) for number in turn["pictures"] if number in unseen]
            yield turn | {"context": parts, "pictures": images}


def _turn(turn: Saved, trained: NDArray[np.float32] | None, speller: Speller | None) -> Saved:
    context, sampled = turn["context"], turn["sampled_ids"]
    if trained is not None and len(trained) != len(sampled):
        raise ValueError("the step's advantages are those of other episodes")
    shown = {
        "parent": None if turn["parent"] is None else int(turn["parent"]),
        **({"role": str(turn["role"])} if "role" in turn else {}),
        "contextLength": sum(map(length_of, context)),
        "length": len(sampled),
        "isCut": turn.get("finish_reason") == "length",
        "advantages": None if trained is None else _advantages(trained),
        "pictures": [str(image["png"]) for image in turn.get("pictures", ())],
    }
    reply = _message({"role": "assistant"} | turn.get("message", {}))
    if not speller or not sampled or "model" in turn:  # the speller is the policy's
        return shown | {key: reply[key] for key in ("reasoning", "text", "calls")}
    tokens = speller.tokens(sampled)
    return shown | {
        "context": redacted("".join(_spelled(part, speller) for part in context)),
        "tokens": tokens,
        "thinkingTokens": _thinking_tokens(tokens, reply["reasoning"], reply["text"]),
        "logprobs": _logprobs(turn.get("logprobs")),
        "calls": reply["calls"],
    }


def _thinking_tokens(tokens: list[str], thought: str, answer: str) -> int:
    """How many tokens at the start spell the thought with its marks, or 0 if that is not clear."""
    text, tail = "".join(tokens), thought[-_THOUGHT_TAIL:].strip()
    first_word = "".join(answer.split(maxsplit=1)[:1])  # the rest may have a tool call cut out
    start = text.find(tail) if tail else -1
    while start >= 0:
        end = _THOUGHT_END.match(text, start + len(tail))
        if end and first_word in text[end.end() :]:
            count = bisect_left(list(accumulate(map(len, tokens))), len(text[: end.end()].rstrip()))
            return count + 1
        start = text.find(tail, start + 1)
    return 0


def _spelled(part: Part, speller: Speller) -> str:
    return repeat_note(part) if isinstance(part, Span) else speller.text(tuple(part))


def _advantages(values: NDArray[np.float32]) -> float | list[float | None] | None:
    """One number if all tokens have it. None is a token, or a turn, that was not trained."""
    if np.isnan(values).all():
        return None
    if (values == values[0]).all():
        return finite(float(values[0]))
    return list(map(finite, values.tolist()))


def _logprobs(values: list[float] | None) -> list[float] | None:
    return None if values is None else np.nan_to_num(values).clip(-999, 0).round(2).tolist()


def _messages(episode: Saved) -> list[Saved]:
    """An assistant's message that no turn sampled, such as a prompt's example, is no reply."""
    sampled = [_message(turn["message"]) for turn in episode["turns"] if turn.get("message")]
    replies = [(own["text"], own["calls"]) for own in sampled]

    def is_reply(own: Saved) -> bool:
        is_sampled = not replies or (own["text"], own["calls"]) in replies
        return own["role"] == "assistant" and is_sampled

    return [own | {"isReply": is_reply(own)} for own in map(_message, episode.get("messages", []))]


def _message(message: Saved) -> Saved:
    content = message.get("content") or ""
    functions = (call.get("function", call) for call in message.get("tool_calls") or ())
    return {
        "role": as_text(message.get("role", "")),
        "name": as_text(message.get("name") or ""),
        "reasoning": as_text(message.get("reasoning_content") or ""),
        "text": "\n".join(map(_part, content)) if isinstance(content, list) else as_text(content),
        "calls": [[as_text(f.get(key, "")) for key in ("name", "arguments")] for f in functions],
    }


def _part(part: Any) -> str:
    if not isinstance(part, dict):
        return as_text(part)
    return as_text(part["text"]) if "text" in part else f"[{part.get('type', 'attachment')}]"
