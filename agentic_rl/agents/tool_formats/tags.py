"""Our own format, for a template that has no other: <name>input</name>."""

import itertools
import json
import re
from typing import Any

from agentic_rl.agents.messages import with_system_text
from agentic_rl.agents.tool_formats.base import (
    Escape,
    Functions,
    Prompt,
    ToolFormat,
    calls_in,
    malformed,
    without_calls,
)
from agentic_rl.core.episode import Message
from agentic_rl.core.tool_call import ToolCall, ToolSchema, functions_of


class Tags(ToolFormat):
    """One call a reply. The template sees only system, user and assistant messages with text."""

    name = "tags"

    def prompt(self, messages: list[Message], tools: list[ToolSchema], escape: Escape) -> Prompt:
        messages, _ = super().prompt(messages, tools, escape)
        functions, plain = functions_of(tools), []
        for _, group in itertools.groupby(messages, lambda m: m["role"] in ("tool", "user")):
            run = list(group)
            if any(message["role"] == "tool" for message in run):
                plain.append(_as_one_user_message(run))
            else:
                plain += (_with_calls_as_text(message, functions) for message in run)
        if not tools:
            return plain, []
        guide = "\n".join(["To use a tool, write its tag:", *map(_usage, functions.values())])
        return with_system_text(plain, guide), []

    @property
    def has_parallel_calls(self) -> bool:
        return False

    def signs_of_calls(self, tools: list[ToolSchema]) -> tuple[str, ...]:
        return (*(f"<{name}>" for name in functions_of(tools)), *self.stops(tools))

    def bare_parameter(self, function: dict[str, Any]) -> str | None:
        return _only_text_parameter(function)

    def stops(self, tools: list[ToolSchema]) -> tuple[str, ...]:
        """The closing tags. Without them, the model would go on and make up the result."""
        return tuple(f"</{name}>" for name in functions_of(tools))

    def _split(self, text: str, functions: Functions) -> tuple[str, list[ToolCall]]:
        if not (tag := re.search(f"<(/?)({'|'.join(map(re.escape, functions))})>", text)):
            return text, []
        name, content = tag[2], text[: tag.start()]
        if tag[1]:
            return content, [malformed(f"the call must begin with <{name}>", name)]
        body, closing, _ = text[tag.end() :].partition(f"</{name}>")
        if not closing:
            return content, [malformed(f"the call must end with </{name}>", name)]
        only = _only_text_parameter(functions[name])
        return content, [ToolCall.parse("", name, {only: body.strip()} if only else body.strip())]


def _usage(function: dict[str, Any]) -> str:
    """A tool's line in the system prompt."""
    name, parameters = function["name"], function.get("parameters") or {}
    properties = parameters.get("properties", {})
    if only := _only_text_parameter(function):
        body = only
        notes = {k: v for k, v in properties[only].items() if k not in ("type", "title")}
    else:
        body = f"a JSON object with the keys {json.dumps(properties, ensure_ascii=False)}"
        notes = {}
    if "$defs" in parameters:
        notes["$defs"] = parameters["$defs"]
    words = [
        f"<{name}>{body}</{name}>",
        function.get("description"),
        json.dumps(notes, ensure_ascii=False) if notes else None,
    ]
    return " ".join(filter(None, words))


def _with_calls_as_text(message: Message, functions: Functions) -> Message:
    if not (calls := calls_in(message)):
        return message
    parts = [message["content"]] if message.get("content") else []
    for call in calls:
        only = _only_text_parameter(functions.get(call.name, {}))
        is_text = only and call.arguments.keys() == {only}
        body = call.arguments[only] if only and is_text else call.as_json()["function"]["arguments"]
        parts.append(f"<{call.name}>{body}</{call.name}>")
    return without_calls(message) | {"content": "\n".join(parts)}


def _as_one_user_message(messages: list[Message]) -> Message:
    """Results, and what the user says next, together: many templates make the roles alternate."""
    parts: list[dict[str, Any]] = []
    for message in messages:
        lead = ("\n" if parts else "") + ("Result: " if message["role"] == "tool" else "")
        content = message["content"]
        parts.append({"type": "text", "text": lead})
        parts += content if isinstance(content, list) else [{"type": "text", "text": str(content)}]
    is_text = all(part["type"] == "text" for part in parts)
    return {"role": "user", "content": "".join(p["text"] for p in parts) if is_text else parts}


def _only_text_parameter(function: dict[str, Any]) -> str | None:
    """The name of the tool's parameter, if it has just one and that is a string."""
    properties = (function.get("parameters") or {}).get("properties", {})
    if len(properties) != 1:
        return None
    [(name, schema)] = properties.items()
    return name if isinstance(schema, dict) and schema.get("type") == "string" else None
