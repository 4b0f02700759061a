"""gpt-oss's format, in which thought, answer and calls are messages on different channels."""

import copy
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from agentic_rl.agents.text import Escaped
from agentic_rl.agents.tool_formats.base import (
    Escape,
    Functions,
    Prompt,
    ToolFormat,
    malformed,
    with_every_field,
)
from agentic_rl.agents.tool_formats.json_calls import JSON_TEXT, named_call
from agentic_rl.core.episode import Message
from agentic_rl.core.tool_call import ToolCall, ToolSchema

# The prompt ends inside the first header, after "<|start|>assistant".
_HEADER = re.compile(
    r"(?:<\|start\|>|(?=<\|channel\|>)|\A(?=\s*to=(?:functions\.|[\w.-]+ ?<\|)))"
    r"(.*?)(?:<\|message\|>|(?=<\|(?:end|call|start)\|>)|\Z)",
    re.DOTALL,
)
_END = r"(?:<\|(?:end|call|return)\|>|(?=<\|start\|>)|\Z)"
_TEXT_BODY = re.compile(rf"(.*?){_END}", re.DOTALL)
_JSON_BODY = re.compile(rf"({JSON_TEXT}){_END}", re.DOTALL)
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]*)")


class _Part(NamedTuple):
    """One of harmony's messages. Text outside any has an empty header."""

    header: str
    body: str

    @property
    def is_call(self) -> bool:
        return bool(_RECIPIENT.search(self.header)) or (
            "commentary" in self.header and "json" in self.header
        )

    @property
    def is_thought(self) -> bool:
        return "<|channel|>analysis" in self.header and not self.is_call


def split_channels(raw: str) -> tuple[str, str]:
    """A reply's thought and its answer. The answer keeps any calls in their markup."""
    parts = list(_parts(raw))
    thoughts = [part.body for part in parts if part.is_thought]
    calls = (f"<|start|>{p.header}<|message|>{p.body}<|call|>" for p in parts if p.is_call)
    return "\n".join(thoughts), _text_of(parts) + "".join(calls)


class Harmony(ToolFormat):
    """A message with `to=functions.name` in its header, and the arguments in JSON as its body."""

    name = "harmony"
    ends = ("<|call|>",)
    starts = ("<|start|>", "<|channel|>", "to=")
    has_own_headers = True

    @property
    def has_parallel_calls(self) -> bool:
        return False

    def other_heads(self, name: str) -> list[str]:
        return [f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"]

    def prompt(self, messages: list[Message], tools: list[ToolSchema], escape: Escape) -> Prompt:
        messages, tools = super().prompt(messages, tools, escape)
        tools = list(map(_with_text_defaults, with_every_field(tools)))
        return [_with_preamble(message, escape) for message in messages], tools

    def _split(self, text: str, functions: Functions) -> tuple[str, list[ToolCall]]:
        parts = list(_parts(text))
        return _text_of(parts), [_call(part) for part in parts if part.is_call]


def _parts(text: str) -> Iterator[_Part]:
    at = 0
    while header := _HEADER.search(text, at):
        yield _Part("", text[at : header.start()])
        pattern = _JSON_BODY if _Part(header[1], "").is_call else _TEXT_BODY
        body = pattern.match(text, header.end())
        assert body
        yield _Part(header[1], body[1])
        at = body.end()
    yield _Part("", text[at:])


def _text_of(parts: list[_Part]) -> str:
    return "\n".join(p.body for p in parts if p.body.strip() and not (p.is_call or p.is_thought))


def _call(part: _Part) -> ToolCall:
    if recipient := _RECIPIENT.search(part.header):
        return named_call(recipient[1], part.body)
    return malformed("a call must be addressed with to=functions.NAME")


def _with_preamble(message: Message, escape: Escape) -> Message:
    """Make a call's text a commentary if it has a thought too, as the template refuses both."""
    if not all(message.get(key) for key in ("tool_calls", "thinking", "content")):
        return message
    between = "<|end|><|start|>assistant<|channel|>commentary<|message|>"
    both = escape(message["thinking"]) + between + escape(message["content"])
    return message | {"thinking": Escaped(both), "content": ""}


def _with_text_defaults(tool: ToolSchema) -> ToolSchema:
    """The tool with each choice's default as a string, as the template fails on any other."""
    tool = copy.deepcopy(tool)
    for schema in tool["function"]["parameters"].get("properties", {}).values():
        is_choice = isinstance(schema, dict) and schema.keys() & {"enum", "oneOf"}
        if is_choice and not isinstance(schema.get("default", ""), str):
            schema["default"] = json.dumps(schema["default"])
    return tool
