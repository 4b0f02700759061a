"""A row's tools and tool calls, brought into OpenAI's form."""

import itertools
import json
from typing import Any

from agentic_rl.agents.sft.cells import decoded, given, objects
from agentic_rl.core.episode import Message
from agentic_rl.core.tool_call import ToolSchema

_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")


def read_tools(value: Any, place: str) -> list[ToolSchema]:
    """Tools with or without their `function` wrapper, or with Anthropic's `input_schema`."""
    tools = []
    for tool in objects(value, place):
        function = _function(tool, place)
        for key in given(function, "parameters", "input_schema"):
            function["parameters"] = decoded(function.pop(key), f"{place}: `{key}`")
        tools.append({"type": "function", "function": function})
    return tools


def read_calls(value: Any, place: str) -> list[dict[str, Any]]:
    """Calls with or without their `function` wrapper. Each has its arguments as an object."""
    calls = []
    for call in objects(value, place):
        function = _function(call, place)
        known = ("name", "id", "index", *_ARGUMENT_KEYS)
        if unknown := given(function, *(key for key in function if key not in known)):
            raise ValueError(f"{place}: a call has a name and `arguments`, not `{min(unknown)}`")
        named = {"name": function["name"], "arguments": _arguments(function, place)}
        calls.append({"id": call.get("id"), "type": "function", "function": named})
    return calls


def link_results(messages: list[Message]) -> None:
    """Give each call an id, and each result its call's id and name, which some templates write."""
    new_ids = (f"call{number:05}" for number in itertools.count())  # Mistral's have 9 characters
    waiting: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] == "assistant":
            waiting = list(message.get("tool_calls", ()))
            for call in waiting:
                call["id"] = call["id"] or next(new_ids)
        elif message["role"] == "tool" and waiting:
            call = max(waiting, key=lambda call: _answers(message, call))
            waiting.remove(call)
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])


def _answers(result: Message, call: dict[str, Any]) -> tuple[bool, bool]:
    """Whether their ids match, and whether their names do."""
    return result.get("tool_call_id") == call["id"], result.get("name") == call["function"]["name"]


def _function(wrapped: dict[str, Any], place: str) -> dict[str, Any]:
    if (kind := wrapped.get("type")) not in (None, "function", "tool_use"):
        raise ValueError(f"{place}: only functions can be tools, not {kind!r:.40}")
    bare = {key: value for key, value in wrapped.items() if key != "type"}
    function = decoded(wrapped.get("function") or bare, place)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"{place}: a function needs a `name`, and this is {wrapped!r:.80}")
    return dict(function)


def _arguments(function: dict[str, Any], place: str) -> dict[str, Any]:
    place = f"{place}: the arguments of {function['name']}"
    arguments, *others = given(function, *_ARGUMENT_KEYS).values() or [{}]
    if others or not isinstance(arguments := decoded(arguments, place), dict):
        raise ValueError(f"{place} must be one object, not {function!r:.120}")
    try:
        json.dumps(arguments, allow_nan=False)
    except (TypeError, ValueError) as error:  # Arrow turns text that looks like a date into one
        raise ValueError(f"{place} are not JSON ({error}); store them as JSON text") from error
    return arguments
