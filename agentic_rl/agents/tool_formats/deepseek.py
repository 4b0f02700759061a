"""The formats of DeepSeek V3 and V3.1, whose templates never list the tools."""
# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars)

import json
import re
from typing import ClassVar

from agentic_rl.agents.messages import with_system_text
from agentic_rl.agents.text import Escaped
from agentic_rl.agents.tool_formats.base import (
    Escape,
    Functions,
    Prompt,
    ToolFormat,
    calls_in,
    malformed,
    without_calls,
)
from agentic_rl.agents.tool_formats.json_calls import JSON_TEXT, named_call
from agentic_rl.core.episode import Message
from agentic_rl.core.tool_call import ToolCall, ToolSchema, functions_of

_CALLS_BEGIN, _CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_BEGIN, _SEP, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_CALL = re.compile(rf"{_BEGIN}({JSON_TEXT})(?:{_END}|(?={_BEGIN}|{_CALLS_END})|\Z)", re.DOTALL)


class DeepSeekV3(ToolFormat):
    """V3's and R1's: between the call's tokens, the name and then the arguments in a code block."""

    name = "deepseek"
    markers = (_CALLS_BEGIN, _CALLS_END, _SEP, _END)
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
