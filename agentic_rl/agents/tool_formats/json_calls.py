"""Formats whose arguments are one JSON object: Hermes', Llama's, Mistral's and DeepSeek V3's."""
# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars)

import hashlib
import json
import re
from dataclasses import replace
from typing import Any, ClassVar

from agentic_rl.agents.messages import with_system_text
from agentic_rl.agents.text import Escaped
from agentic_rl.agents.tool_formats.base import (
    Escape,
    Functions,
    Prompt,
    ToolFormat,
    calls_in,
    malformed,
    with_every_field,
    without_calls,
)
from agentic_rl.core.episode import Message
from agentic_rl.core.tool_call import ToolCall, ToolSchema, functions_of, read_json

# Text up to the first match of what follows in the pattern, passing over JSON strings, which may
# hold any marker. What follows must also match at \Z: the pattern then never backtracks.
JSON_TEXT = r'(?:"[^"\\]*(?:\\.[^"\\]*)*"?|.)*?'


class Hermes(ToolFormat):
    """Qwen2.5's and Qwen3's too: <tool_call>{"name": ..., "arguments": {...}}</tool_call>."""

    name = "hermes"
    markers = ("</tool_call>",)
    starts = ("<tool_call>",)
    _CALL = re.compile(rf"<tool_call>({JSON_TEXT})(?:</tool_call>|(?=<tool_call>)|\Z)", re.DOTALL)

    def _split(self, text: str, functions: Functions) -> tuple[str, list[ToolCall]]:
        pieces = self._CALL.split(text)
        return "".join(pieces[::2]), list(map(_call_in_json, pieces[1::2]))


class Llama(ToolFormat):
    """{"name": ..., "parameters": {...}}, as the whole reply or after <|python_tag|>."""

    name = "llama"
    has_closing_tag = False
    ends = ("<|eom_id|>",)
    _TAG = "<|python_tag|>"
    starts = (_TAG, "{")
    _START = re.compile(
        r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"(?P<name>[^"]*)"?'
        r'(?P<arguments>\s*,\s*"(?:parameters|arguments)")?'
    )
    _CALL = re.compile(rf"(?!\Z)({JSON_TEXT})(?:;|\Z)", re.DOTALL)

    def prompt(self, messages: list[Message], tools: list[ToolSchema], escape: Escape) -> Prompt:
        messages, tools = super().prompt(messages, tools, escape)
        return [self._keeping_text(message, escape) for message in messages], tools

    def _keeping_text(self, message: Message, escape: Escape) -> Message:
        """The template drops text beside a call, so such a call is written into the text."""
        if not (message.get("content") and (calls := calls_in(message))):
            return message
        objects = ({"name": call.name, "parameters": call.arguments} for call in calls)
        spelled = "; ".join(json.dumps(call, ensure_ascii=False) for call in objects)
        content = escape(message["content"]) + self._TAG + escape(spelled)
        return without_calls(message) | {"content": Escaped(content)}

    def _split(self, text: str, functions: Functions) -> tuple[str, list[ToolCall]]:
        start = self._START.match(text.lstrip())
        if start and (start["arguments"] or start["name"] in functions):
            return "", self._calls(text)
        before, tag, after = text.partition(self._TAG)
        if tag:
            return before, self._calls(after)
        if any(m["arguments"] and m["name"] in functions for m in self._START.finditer(text)):
            return text, [malformed("a call must be the whole reply, with no text around it")]
        return text, []

    def _calls(self, text: str) -> list[ToolCall]:
        return list(map(_call_in_json, self._CALL.findall(text.strip()) or [""]))


class Mistral(ToolFormat):
    """[TOOL_CALLS]name[ARGS]{...} for each call. Older models write one JSON list of calls."""

    name = "mistral"
    has_closing_tag = False
    markers = ("[ARGS]",)
    starts = ("[TOOL_CALLS]",)
    _CALLS = re.compile(rf"\[TOOL_CALLS\]({JSON_TEXT})(?=\[TOOL_CALLS\]|\Z)", re.DOTALL)
    _HEAD = re.compile(r"([^\s\[]+)(?:\[CALL_ID\](\w*))?\[ARGS\]")

    def prompt(self, messages: list[Message], tools: list[ToolSchema], escape: Escape) -> Prompt:
        messages, tools = super().prompt(messages, tools, escape)
        return list(map(_with_short_result_id, messages)), with_every_field(tools)

    def with_calls(self, message: Message, calls: list[ToolCall]) -> Message:
        return super().with_calls(message, [replace(c, id=_short_id(c.id)) for c in calls])

    def _split(self, text: str, functions: Functions) -> tuple[str, list[ToolCall]]:
        pieces = self._CALLS.split(text)
        return pieces[0], [call for body in pieces[1::2] for call in self._calls(body.strip())]

    def _calls(self, body: str) -> list[ToolCall]:
        if head := self._HEAD.match(body):
            return [replace(named_call(head[1], body[head.end() :]), id=head[2] or "")]
        if not body.startswith("["):
            return [malformed("a call must be the tool's name, [ARGS], and a JSON object")]
        try:
            entries = read_json(body)
        except ValueError as error:
            return [malformed(f"the calls are not valid JSON: {error}")]
        return list(map(_call_in_object, entries)) or [malformed("the list of calls is empty")]


_CALLS_BEGIN, _CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_BEGIN, _SEP, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_CALL = re.compile(rf"{_BEGIN}({JSON_TEXT})(?:{_END}|(?={_BEGIN}|{_CALLS_END})|\Z)", re.DOTALL)


class DeepSeekV3(ToolFormat):
    """V3's and R1's: between the call's tokens, the name and then the arguments in a code block.

    Their templates, like V3.1's, never list the tools.
    """

    name = "deepseek"
    markers = (_CALLS_BEGIN, _CALLS_END, _SEP, _END)
    starts = (_BEGIN,)
    _SPELLING: ClassVar[str] = f"function{_SEP}{{name}}\n```json\n{{arguments}}\n```"
    _BETWEEN_CALLS: ClassVar[str] = "\n"
    _BODY = re.compile(rf"function{_SEP}([^\s`]+)\s*```(?:json)?(.*)```", re.DOTALL)

    def prompt(self, messages: list[Message], tools: list[ToolSchema], escape: Escape) -> Prompt:
        messages, _ = super().prompt(messages, tools, escape)
        messages = [self._with_calls_as_text(message, escape) for message in messages]
        if not tools:
            return messages, []
        system, *rest = with_system_text(messages, "")
        guide = self._guide(escape(functions_of(tools)))
        return [system | {"content": Escaped(escape(system["content"]) + guide)}, *rest], []

    def _guide(self, functions: Functions) -> str:
        listed = (json.dumps(function, ensure_ascii=False) for function in functions.values())
        example = self._spelled([("NAME", '{"KEY": VALUE}')])
        return "\n".join(["These are your tools:", *listed, "", "Call them like this:", example])

    def _with_calls_as_text(self, message: Message, escape: Escape) -> Message:
        """R1's template opens only the first list of calls in a chat, so we write them all."""
        if not (calls := calls_in(message)):
            return message
        pairs = [(call.name, call.as_json()["function"]["arguments"]) for call in calls]
        content = escape(message["content"]) + self._spelled(escape(pairs))
        return without_calls(message) | {"content": Escaped(content)}

    def _spelled(self, calls: list[tuple[str, str]]) -> str:
        bodies = (self._SPELLING.format(name=name, arguments=text) for name, text in calls)
        listed = self._BETWEEN_CALLS.join(_BEGIN + body + _END for body in bodies)
        return _CALLS_BEGIN + listed + _CALLS_END

    def _split(self, text: str, functions: Functions) -> tuple[str, list[ToolCall]]:
        pieces = _CALL.split(text)
        if not (calls := list(map(self._call, pieces[1::2]))):
            return text, []
        return "".join(pieces[::2]).replace(_CALLS_BEGIN, "").replace(_CALLS_END, ""), calls

    def _call(self, body: str) -> ToolCall:
        if match := self._BODY.fullmatch(body.strip()):
            return named_call(match[1], match[2])
        return malformed("the call is not written as the system message shows")


class DeepSeekV31(DeepSeekV3):
    """V3.1's and V3.2-Exp's: between the call's tokens, the name, a separator and the arguments."""

    _SPELLING = f"{{name}}{_SEP}{{arguments}}"
    _BETWEEN_CALLS = ""
    _BODY = re.compile(rf"([^\s<]+){_SEP}(.*)", re.DOTALL)


def named_call(name: str, arguments: str) -> ToolCall:
    """A call from its arguments in JSON. With none at all it was cut off, and is malformed."""
    if not arguments.strip():
        return malformed("the arguments must be a JSON object", name)
    return ToolCall.parse("", name, arguments.strip())


def _call_in_json(text: str) -> ToolCall:
    try:
        return _call_in_object(read_json(text))
    except ValueError as error:
        return malformed(f"the call is not valid JSON: {error}")


def _call_in_object(call: Any) -> ToolCall:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return malformed('the call must be a JSON object with a "name"')
    if others := call.keys() - {"name", "arguments", "parameters", "type", "id"}:
        return malformed(
            f'the call has the key "{min(others)}" outside its arguments', call["name"]
        )
    id = call["id"] if isinstance(call.get("id"), str) and _is_short(call["id"]) else ""
    return ToolCall.parse(id, call["name"], call.get("arguments", call.get("parameters", {})))


def _is_short(id: str) -> bool:
    return len(id) == 9 and id.isascii() and id.isalnum()


def _short_id(id: str) -> str:
    """Nine letters and digits, as Mistral's templates demand: the model's own, if it wrote some."""
    own = id.rpartition("_")[2]
    return own if _is_short(own) else hashlib.sha256(id.encode()).hexdigest()[:9]


def _with_short_result_id(message: Message) -> Message:
    if message["role"] != "tool":
        return message
    return message | {"tool_call_id": _short_id(message.get("tool_call_id") or "")}
