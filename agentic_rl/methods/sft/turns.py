"""A row's messages and tool calls, in any of their dialects, with whether each is to be learned."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from agentic_rl.agents.messages import THOUGHT_KEYS, normalised_message
from agentic_rl.core.episode import Message
from agentic_rl.core.tool_call import ToolSchema

_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "tool_call"),
    **dict.fromkeys(("function", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("observation", "observations"), "tool"),
}
_WEIGHT_KEYS = ("weight", "loss", "loss_scale", "train", "training", "step_loss_mask")
_CALL_KEYS = ("tool_calls", "function_call")
_RESULT_KEYS = ("tool_call_id", "name")
_KNOWN_KEYS = ("role", "from", "content", "value", "id", "timestamp", *_CALL_KEYS, *_WEIGHT_KEYS)
_LEADING_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)


def given(row: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    """Those of the keys that have a value. Tables fill the gaps with null, NaN or an empty cell."""
    return {key: value for key in keys if not is_blank(value := row.get(key))}


def is_blank(value: Any) -> bool:
    if isinstance(value, str | list | dict):
        return not value
    return value is None or (isinstance(value, float) and math.isnan(value))


def decoded(value: Any, place: str) -> Any:
    """The value, or what it spells if it is JSON text, as tables often store nested data."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{place} is text, and not valid JSON: {error}") from error


def objects(value: Any, place: str) -> list[dict[str, Any]]:
    """A list of objects. It may be a single one, and it or its items may be JSON text."""
    value = decoded(value, place)
    items = [] if value is None else value if isinstance(value, list) else [value]
    items = [decoded(item, f"{place}[{index}]") for index, item in enumerate(items)]
    if not all(isinstance(item, dict) for item in items):
        raise ValueError(f"{place} must be a list of objects, not {value!r:.80}")
    return items


def flag(value: Any, place: str) -> bool:
    """A value that is true or false, or 1 or 0, perhaps as text."""
    spelled = str(value).strip().lower()
    if spelled not in ("true", "1", "1.0", "false", "0", "0.0"):
        raise ValueError(f"{place} is {value!r:.40}; it can only be 0 or 1, or false or true")
    return spelled in ("true", "1", "1.0")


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


@dataclass
class Entry:
    message: Message
    place: str
    weight: bool | None = None  # as the row gives it

    @property
    def is_learned(self) -> bool:
        return self.message["role"] == "assistant" and self.weight is not False


def read_entries(value: Any, column: str) -> list[Entry]:
    """The column's messages, normalised. Calls that stand alone join the reply that makes them."""
    entries: list[Entry] = []
    for index, item in enumerate(objects(value, column)):
        place = f"{column}[{index}]"
        for raw in _unpaired(item):
            role, weight = _role(raw, place), _weight(raw, place)
            if weight and role not in ("assistant", "tool_call"):
                raise ValueError(
                    f"{place}: a {role} message has a weight; only replies are learned"
                )
            for message in _messages(raw, role, place):
                entry = Entry(normalised_message(message, place), place, weight)
                if role == "tool_call" and entries and entries[-1].message["role"] == "assistant":
                    _add_calls(entries[-1], entry)
                else:
                    entries.append(entry)
    return entries


def _unpaired(item: dict[str, Any]) -> list[dict[str, Any]]:
    """ms-swift's {"human": ..., "assistant": ...} is two messages."""
    item = {key: value for key, value in item.items() if value is not None or key == "content"}
    by_role = {_ROLES.get(key, key): value for key, value in item.items()}
    if len(item) == 2 and by_role.keys() == {"user", "assistant"}:
        return [{"role": role, "content": by_role[role]} for role in ("user", "assistant")]
    return [item]


def _role(raw: dict[str, Any], place: str) -> str:
    if not isinstance(role := raw.get("role", raw.get("from")), str):
        raise ValueError(f"{place} has no `role` or `from`; its keys are {', '.join(raw):.200}")
    role = _ROLES.get(role.replace("-", "_"), role)
    known = (*_KNOWN_KEYS, *THOUGHT_KEYS, *(_RESULT_KEYS if role == "tool" else ()))
    if unknown := given(raw, *(key for key in raw if key not in known)):
        raise ValueError(
            f"{place}: SFT cannot honour `{min(unknown)}` in a {role} message; remove it, or put "
            "it in the content"
        )
    return role


def _weight(raw: dict[str, Any], place: str) -> bool | None:
    weights = [flag(value, f"{place}: `{key}`") for key, value in given(raw, *_WEIGHT_KEYS).items()]
    return all(weights) if weights else None


def _messages(raw: dict[str, Any], role: str, place: str) -> Iterator[Message]:
    if len(given(raw, "content", "value")) > 1:
        raise ValueError(f"{place} has both `content` and `value`")
    content: Any = raw.get("value") if raw.get("content") is None else raw["content"]
    calls = [
        call for key in given(raw, *_CALL_KEYS) for call in objects(raw[key], f"{place}.{key}")
    ]
    if role == "tool_call":  # in LLaMA-Factory's data, a thought may come before the call's JSON
        thought = _LEADING_THOUGHT.match(content) if isinstance(content, str) else None
        calls += objects(content[thought.end() :] if thought else content, f"{place}: the call")
        role, content = "assistant", thought[0] if thought else None
    elif isinstance(content, list):  # Anthropic's form has calls and results among its parts
        _refuse_weighted_parts(content, place)
        calls += _parts(content, "tool_use")
        results = _parts(content, "tool_result")
        yield from (_result(part, place) for part in results)
        content = [part for part in content if part not in calls and part not in results]
        if results and not content:
            return
    kept = given(raw, *THOUGHT_KEYS, *_RESULT_KEYS)
    if content is None and not calls and not kept:
        raise ValueError(f"{place} has no content")
    yield {"role": role, "content": content, **kept, "tool_calls": read_calls(calls, place)}


def _parts(content: list[Any], kind: str) -> list[dict[str, Any]]:
    return [part for part in content if isinstance(part, dict) and part.get("type") == kind]


def _refuse_weighted_parts(content: list[Any], place: str) -> None:
    for part in content:
        for key in given(part, *_WEIGHT_KEYS) if isinstance(part, dict) else ():
            raise ValueError(f"{place}: SFT cannot honour `{key}` in a part, only in a whole reply")


def _result(part: dict[str, Any], place: str) -> Message:
    if part.get("is_error"):
        raise ValueError(f"{place}: SFT cannot honour `is_error`; say it in the result's content")
    return {"role": "tool", "content": part.get("content"), "tool_call_id": part.get("tool_use_id")}


def _add_calls(reply: Entry, calls: Entry) -> None:
    # As in ms-swift, a run of calls has the weight of the first.
    inherits = calls.weight is None and "tool_calls" in reply.message
    if calls.is_learned != reply.is_learned and not inherits:
        raise ValueError(f"{calls.place} is part of {reply.place}'s turn, and has another weight")
    if calls.message["content"] or "reasoning_content" in calls.message:
        raise ValueError(f"{calls.place} has a thought in the middle of {reply.place}'s turn")
    added = calls.message.get("tool_calls", [])
    reply.message["tool_calls"] = [*reply.message.get("tool_calls", ()), *added]


def holds_messages(value: Any) -> bool:
    """Whether a value is a message or a list of them, perhaps as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = decoded(value, "")
        except ValueError:
            return False  # ordinary text that begins with a bracket
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(value, list) and isinstance(first, str) and first.startswith("{"):
        return holds_messages(f"[{first}]")
    keys = first.keys() if isinstance(first, dict) else set()
    has_content = bool(keys & {"content", "tool_calls"})
    return ("role" in keys and has_content) or keys >= {"from", "value"}
