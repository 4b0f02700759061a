"""An OpenAI-compatible API's answers."""

import re
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

_GIVEN_UP = re.compile("abort|error|insufficient")
# Gemini, Zhipu and Anthropic have their own names for OpenAI's first.
_FILTERED = re.compile(
    "content_filter|safety|recitation|blocklist|prohibited|spii|sensitive|refusal", re.I
)
# A server with no reasoning parser leaves the thought in the content, maybe without its opening.
_INLINE_THOUGHT = re.compile(
    r"\s*<(think|thought)>(?P<opened>.*?)(</\1>|\Z)|(?P<bare>((?!<think>).)*?)\n</think>\n", re.S
)


class _Function(BaseModel):
    name: str
    arguments: Any = None


class Call(BaseModel):
    model_config = ConfigDict(extra="allow")

    id: str | None = None
    function: _Function


class ReturnedMessage(BaseModel):
    model_config = ConfigDict(extra="allow")

    content: str | None = None
    refusal: str | None = None  # where OpenAI puts a model's own words when it declines
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's, Groq's and OpenRouter's name for it
    tool_calls: list[Call] | None = None

    @property
    def text(self) -> str:
        """The answer, without any thought."""
        text = self.content or self.refusal or ""
        return text[inline.end() :].lstrip() if (inline := self.inline_thought) else text

    @property
    def thought(self) -> str:
        if inline := self.inline_thought:
            return (inline["opened"] or inline["bare"] or "").strip()
        return self.reasoning_content or self.reasoning or ""

    @property
    def inline_thought(self) -> re.Match[str] | None:
        is_apart = self.reasoning_content or self.reasoning
        return None if is_apart else _INLINE_THOUGHT.match(self.content or "")


class Choice(BaseModel):
    message: ReturnedMessage | None = None
    text: str | None = None
    finish_reason: str | None = None

    @property
    def is_filtered(self) -> bool:
        return bool(_FILTERED.search(self.finish_reason or ""))

    @property
    def has_malformed_call(self) -> bool:
        """Gemini leaves out a tool call that it cannot parse, and says so only here."""
        return "malformed_function_call" in (self.finish_reason or "").lower()

    @property
    def is_whole(self) -> bool:
        """False if the server gave up. Grading that would count an outage as a wrong answer."""
        if self.is_filtered or self.has_malformed_call:
            return True
        message = self.message or ReturnedMessage()
        has_reply = message.tool_calls or (message.content, self.text) != (None, None)
        is_excused = self.message and self.finish_reason in ("stop", "length")
        return bool(has_reply or is_excused) and not _GIVEN_UP.search(self.finish_reason or "")


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Completion(BaseModel):
    choices: list[Choice] = Field(min_length=1)
    usage: _Usage | None = None
    limited_by_context: bool = False  # ours: the context had less room than the call's limit

    @property
    def message(self) -> ReturnedMessage:
        return self.choices[0].message or ReturnedMessage()

    def tokens(self) -> dict[str, int]:
        return {name: count or 0 for name, count in self.usage or _Usage()}


class _Listed(BaseModel):
    id: str
    root: str | None = None


class Listing(BaseModel):
    """The models that an API serves."""

    data: list[_Listed]
