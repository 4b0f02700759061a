"""A model's request to use a tool."""

import json
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from agentic_rl.core.episode import Message

ToolSchema = dict[str, Any]  # as OpenAI's chat API and chat templates take it


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]
    error: str | None = None  # why it cannot be carried out, in words for the model

    def result(self, content: str) -> Message:
        """The message that answers it."""
        return {"role": "tool", "tool_call_id": self.id, "name": self.name, "content": content}

    def among(self, names: Collection[str]) -> "ToolCall":
        """Returns the call, with an error unless it names one of these tools."""
        if self.error or self.name in names:
            return self
        return replace(self, error=f"there is no tool {self.name}; use {' or '.join(names)}")

    def as_json(self) -> dict[str, Any]:
        arguments = json.dumps(self.arguments, ensure_ascii=False)
        function = {"name": self.name, "arguments": arguments}
        return {"id": self.id, "type": "function", "function": function}

    @classmethod
    def parse(cls, id: str, name: str, arguments: Any) -> "ToolCall":
        """`arguments` is an object, or one spelled in JSON."""
        try:
            value = read_json(arguments or "{}") if isinstance(arguments, str) else arguments
        except ValueError as error:
            return cls(id, name, {}, f"the arguments are not valid JSON: {error}")
        if not isinstance(value, dict):
            return cls(id, name, {}, "the arguments must be a JSON object")
        return cls(id, name, value)

    @classmethod
    def all_in(cls, message: Message) -> list["ToolCall"]:
        calls = (
            (call.get("id") or "", call["function"]) for call in message.get("tool_calls") or ()
        )
        return [cls.parse(id, call["name"], call.get("arguments", {})) for id, call in calls]


def read_json(text: str) -> Any:
    """A model's JSON. It may hold raw line breaks, but nothing that cannot be sent on."""
    try:
        value = json.loads(text, strict=False)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return value


def tool_schema(name: str, description: str, parameters: dict[str, Any]) -> ToolSchema:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def functions_of(tools: list[ToolSchema]) -> dict[str, dict[str, Any]]:
    """Returns the tools' functions by name. Templates also take one without its wrapper."""
    functions = (tool.get("function", tool) for tool in tools)
    return {function["name"]: function for function in functions}
