"""Changing a request to what one API accepts, as its refusals reveal."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from agentic_rl.runtime.log import logger
from agentic_rl.services import errors
from agentic_rl.services.http import ServiceError

Body = dict[str, Any]

_LIMITS = ("max_tokens", "max_completion_tokens")
_UNSUPPORTED = r"unsupported|not support|unknown name|deprecated|only .{0,20}\b(is|are)\b"
_LIMIT_NAMED = re.compile(r"max_(completion_|new_|output_)?tokens|maxOutputTokens", re.I)
# The most that a model writes, in the words of DashScope and DeepSeek, OpenAI, Groq and Anthropic.
_CAP = re.compile(
    r"max_tokens[^\[]{0,20}\[\d+, ?(\d+)\]|at most (\d+) completion tokens"
    r"|tokens` must be less than or equal to `(\d+)`|max_tokens: \d+ > (\d+)"
)
_CONTEXT = re.compile(r"(?:context length (?:is|of)|\bLimit) (\d+)")
_TOTAL = re.compile(r"(?:[Rr]equested|requested about|total of) (\d+)(?: tokens|[.,])")
_PROMPT = re.compile(r"(?:has|contains) (\d+) input tokens")
# What Google documents for a call that Gemini did not write.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class _Fix(NamedTuple):
    refusal: str  # a pattern in the error's text
    edit: Callable[[Body], Body]
    warning: str = ""  # if it changes what the model does


def _leaving_out(name: str) -> _Fix:
    return _Fix(
        rf"\b{name}\b[^{{}}]{{0,30}}({_UNSUPPORTED})|({_UNSUPPORTED})[^{{}}]{{0,20}}\b{name}\b",
        lambda request: _without(request, name),
        f"does not take this {name}, so its own is used",
    )


def _with_newer_limit_name(request: Body) -> Body:
    return {_LIMITS[1] if name == _LIMITS[0] else name: value for name, value in request.items()}


def _with_thought(message: Body) -> Body:
    return {"reasoning_content": ""} | message if message["role"] == "assistant" else message


def _with_signature(message: Body) -> Body:
    if not message.get("tool_calls"):
        return message
    first, *others = message["tool_calls"]
    return message | {"tool_calls": [{"extra_content": _NO_SIGNATURE} | first, *others]}


def _in_messages(edit: Callable[[Body], Body]) -> Callable[[Body], Body]:
    return lambda request: {
        key: list(map(edit, value)) if key == "messages" else value
        for key, value in request.items()
    }


_FIXES = (
    _Fix(r"(unsupported|not supported).*max_completion_tokens", _with_newer_limit_name),
    *map(_leaving_out, ("temperature", "top_p", "presence_penalty", "frequency_penalty")),
    _Fix(
        r"enable_thinking must be set to false",
        lambda request: {"enable_thinking": False} | request,
        "thinks only in streamed calls, so it answers without thinking",
    ),
    # For messages that the agent wrote in the assistant's name, such as examples.
    _Fix(r"reasoning_content.{0,40}(must be passed back|is missing)", _in_messages(_with_thought)),
    _Fix(r"missing a.{0,3}thought.signature", _in_messages(_with_signature)),
)


class Dialect:
    """What one model's API has refused so far, so that later requests avoid it."""

    def __init__(self, api_name: str) -> None:
        self._api_name = api_name
        self._fixes: list[_Fix] = []
        self._cap: int | None = None

    def request(self, body: Body) -> Body:
        if self._cap:
            body = body | {name: min(body[name], self._cap) for name in _LIMITS if name in body}
        for fix in self._fixes:
            body = fix.edit(body)
        return body

    def mended(self, request: Body, error: ServiceError) -> Body | None:
        """Another request that may avoid this refusal, or None. Doing so again and again ends."""
        if error.may_pass:
            return None
        for fix in _FIXES:
            is_meant = re.search(fix.refusal, error.body, re.I)
            if is_meant and (changed := fix.edit(request)) != request:
                self._adopt(fix)
                return changed
        return self._shortened(request, error)

    def _adopt(self, fix: _Fix) -> None:
        if fix not in self._fixes:
            self._fixes.append(fix)
            if fix.warning:
                logger.warning(f"{self._api_name} {fix.warning}")

    def _shortened(self, request: Body, error: ServiceError) -> Body | None:
        """The request with a reply limit that the model has room for, or None."""
        if not (name := next(filter(request.get, _LIMITS), None)):
            return None
        limit = request[name]
        if (cap := _number(_CAP, error.body)) and cap < limit:
            self._cap = cap
            return request | {name: cap}
        if (room := _room(error.body, limit)) is not None and room < limit:
            return request | {name: room} if room > 0 else None
        if not (errors.is_full_context(error) or _LIMIT_NAMED.search(error.body)):
            return None
        # The room is less than the limit, and a chat with no limit gets all of that room.
        if "messages" in request:
            return _without(request, name)
        return request | {name: limit // 2} if limit > 1 else None  # a text would get 16 tokens


def _room(said: str, limit: int) -> int | None:
    """The tokens left for the reply, if the error counts them. vLLM's "at least" does not."""
    context, total, prompt = (_number(pattern, said) for pattern in (_CONTEXT, _TOTAL, _PROMPT))
    if context and total:
        return limit - (total - context)
    return context - prompt if context and prompt else None


def _number(pattern: re.Pattern[str], said: str) -> int | None:
    found = pattern.search(said)
    return int(found[found.lastindex or 0]) if found else None


def _without(request: Body, name: str) -> Body:
    return {key: value for key, value in request.items() if key != name}
