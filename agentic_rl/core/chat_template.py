"""A job's chat template, and the tokens that end the model's turn under it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from jinja2 import TemplateError

from agentic_rl.core.episode import Message
from agentic_rl.core.tool_call import tool_schema

_OWN, _NEXT = "OwnWords", "NextWords"  # mark the model's turn, and the message after it
_TOOL = tool_schema("note", "Notes.", {"type": "object", "properties": {"x": {"type": "string"}}})
# Two, so that a token that closes each call is not taken for the end of the turn.
_CALLS = [
    {"id": id, "type": "function", "function": {"name": "note", "arguments": {"x": _OWN}}}
    for id in ("call00001", "call00002")
]


@dataclass(frozen=True)
class TemplateChoice:
    text: str | None = None  # None keeps the model folder's own
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class TurnEnds:
    ids: frozenset[int]  # sampling stops at any of them
    after_reply: int
    after_call: int
    missing_token: str | None = None  # the template's end, if the tokenizer has no such token


def find_turn_ends(
    tokenizer: Any, listed: Iterable[int] = (), template_kwargs: dict[str, Any] | None = None
) -> TurnEnds:
    """The tokenizer's EOS, the ids that the model lists, and the ends that its template writes.

    A base model often lists only the end of a document, though its template has another.
    """
    known = {tokenizer.eos_token_id, *listed}
    probe = _Probe(tokenizer, template_kwargs or {})
    reply = probe.after_reply()
    after_reply = _end_of_reply(reply, probe, tokenizer.eos_token_id)
    call = probe.after_call()
    closing = probe.tokens(call.last)
    if reply.last.strip():
        ends = [id for id in closing if id in {after_reply, *known}] or closing[-1:]
    else:
        ends = probe.tokens(call.followed.removeprefix(call.last))
    after_call = ends[0] if ends else after_reply
    spelled = None if probe.tokens(reply.last) else re.match(r"\s*(<[^\s<>]+>)", reply.last)
    ids = frozenset({*known, after_reply, after_call})
    return TurnEnds(ids, after_reply, after_call, spelled[1] if spelled else None)


@dataclass(frozen=True)
class _Tail:
    """What a template writes after the model's own words."""

    last: str = ""  # when they end the conversation
    followed: str = ""  # up to the next message's words


def _end_of_reply(tail: _Tail, probe: "_Probe", eos: int) -> int:
    if not tail.last.strip():  # as in GLM, where the next role's tag ends a turn
        return [*probe.tokens(tail.followed), eos][0]
    closing = probe.tokens(tail.last) or [eos]
    # Where the two differ, the template has gone on to close the whole conversation.
    return closing[-1] if tail.followed.startswith(tail.last) else closing[0]


class _Probe:
    """Renders short conversations, to see how the template closes a turn."""

    def __init__(self, tokenizer: Any, template_kwargs: dict[str, Any]) -> None:
        self._tokenizer, self._kwargs = tokenizer, template_kwargs
        added = tokenizer.added_tokens_decoder.items()
        self._ids = {token.content: id for id, token in added if token.content.strip()}

    def tokens(self, text: str) -> list[int]:
        """The added tokens in the text, in order."""
        present = sorted(filter(text.__contains__, self._ids), key=len, reverse=True)
        found = re.findall("|".join(map(re.escape, present)), text) if present else []
        return [self._ids[token] for token in found]

    def after_reply(self) -> _Tail:
        turns = {"Hello": "user", _OWN: "assistant", _NEXT: "user"}
        plain = [{"role": role, "content": text} for text, role in turns.items()]
        in_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in plain]
        return self._tail(plain, None) or self._tail(in_parts, None) or _Tail()

    def after_call(self) -> _Tail:
        messages: list[Message] = [
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "content": "", "tool_calls": _CALLS},
            {"role": "tool", "name": "note", "tool_call_id": "call00001", "content": _NEXT},
        ]
        return self._tail(messages, [_TOOL]) or _Tail()

    def _tail(self, messages: list[Message], tools: list[Any] | None) -> _Tail | None:
        """None if the template does not write such a conversation."""
        try:
            last, followed = (
                self._tokenizer.apply_chat_template(m, tools=tools, tokenize=False, **self._kwargs)
                for m in (messages[:-1], messages)
            )
        except (TemplateError, TypeError, ValueError):  # the checks of a template report these
            return None
        if _OWN not in last:
            return None
        return _Tail(last.rpartition(_OWN)[2], followed.rpartition(_OWN)[2].partition(_NEXT)[0])
