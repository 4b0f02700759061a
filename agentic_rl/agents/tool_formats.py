"""How each family of models is told of tools, and how it spells a call."""

import itertools
import json
import re
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

from agentic_rl.agents.system_prompt import with_system_text
from agentic_rl.core.episode import Message
from agentic_rl.core.tool_call import ToolCall, ToolSchema, functions_of, read_json

_IN_THOUGHT = "end your reasoning with </think> before you write a tool's tag"


class ToolFormat(ABC):
    def prompt(
        self, messages: list[Message], tools: list[ToolSchema]
    ) -> tuple[list[Message], list[ToolSchema]]:
        """What the chat template is given."""
        return list(map(_with_parsed_arguments, messages)), tools

    def stops(self, tools: list[ToolSchema]) -> tuple[str, ...]:
        return ()

    def parse(self, text: str, tools: list[ToolSchema], id: str) -> tuple[str, list[ToolCall]]:
        """The reply without its calls, and the calls. One inside <think> does not count."""
        thought, mark, rest = text.rpartition("</think>")
        if rest.lstrip().startswith("<think>"):
            was_stopped = text.endswith(self.stops(tools))
            return text, [ToolCall(f"{id}_0", "", {}, _IN_THOUGHT)] if was_stopped else []
        functions = functions_of(tools)
        content, calls = self._split(rest, functions)
        calls = [replace(c, id=f"{id}_{n}").among(functions) for n, c in enumerate(calls)]
        return ((thought + mark + content).strip() if calls else text), calls

    @abstractmethod
    def _split(self, text: str, functions: dict[str, Any]) -> tuple[str, list[ToolCall]]: ...


class Hermes(ToolFormat):
    """Qwen's too: <tool_call>{"name": ..., "arguments": {...}}</tool_call>."""

    _CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|(?=<tool_call>)|\Z)", re.DOTALL)

    def _split(self, text: str, functions: dict[str, Any]) -> tuple[str, list[ToolCall]]:
        return self._CALL.sub("", text), list(map(_json_call, self._CALL.findall(text)))


class Llama(ToolFormat):
    """The whole reply is {"name": ..., "parameters": {...}}."""

    _MARK = "<|python_tag|>"
    _START = re.compile(r'\{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:')

    def _split(self, text: str, functions: dict[str, Any]) -> tuple[str, list[ToolCall]]:
        content, mark, body = text.rpartition(self._MARK)
        is_call = self._START.match(body.strip()) and re.search('"parameters"|"arguments"', body)
        return (content, [_json_call(body)]) if mark or is_call else (text, [])


class Tags(ToolFormat):
    """For a template that knows no tools: <name>input</name>, one call a reply."""

    def prompt(
        self, messages: list[Message], tools: list[ToolSchema]
    ) -> tuple[list[Message], list[ToolSchema]]:
        functions, plain = functions_of(tools), []
        for is_result, run in itertools.groupby(messages, lambda m: m["role"] == "tool"):
            if is_result:
                results = "\n".join(f"Result: {message['content']}" for message in run)
                plain.append({"role": "user", "content": results})
            else:
                plain += (self._spelled(message, functions) for message in run)
        if not tools:
            return plain, []
        guide = "\n".join(["To use a tool, write its tag:", *map(self._usage, functions.values())])
        return with_system_text(plain, guide), []

    def stops(self, tools: list[ToolSchema]) -> tuple[str, ...]:
        """Without them, the model would go on and make up the result."""
        return tuple(f"</{name}>" for name in functions_of(tools))

    def _split(self, text: str, functions: dict[str, Any]) -> tuple[str, list[ToolCall]]:
        if not (opening := re.search(f"<({'|'.join(map(re.escape, functions))})>", text)):
            return text, []
        name, content = opening[1], text[: opening.start()]
        body, closing, _ = text[opening.end() :].partition(f"</{name}>")
        if not closing:
            return content, [ToolCall("", name, {}, f"the call must end with </{name}>")]
        only = _only_text_parameter(functions[name])
        return content, [ToolCall.parse("", name, {only: body.strip()} if only else body.strip())]

    def _usage(self, function: dict[str, Any]) -> str:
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

    def _spelled(self, message: Message, functions: dict[str, Any]) -> Message:
        if not (calls := ToolCall.all_in(message)):
            return message
        parts = [message["content"]] if message.get("content") else []
        for call in calls:
            only = _only_text_parameter(functions.get(call.name, {}))
            body = call.arguments.get(only or "", call.as_json()["function"]["arguments"])
            parts.append(f"<{call.name}>{body}</{call.name}>")
        return {"role": message["role"], "content": "\n".join(parts)}


FORMATS: dict[str, ToolFormat] = {"hermes": Hermes(), "llama": Llama(), "tags": Tags()}


def detect_format(with_tools: str, without: str) -> ToolFormat:
    """From one chat as the template renders it in both ways."""
    if with_tools == without:
        return FORMATS["tags"]
    if "<tool_call>" in with_tools and '"arguments"' in with_tools:
        return FORMATS["hermes"]
    if "Environment: ipython" in with_tools:
        return FORMATS["llama"]
    raise ValueError(
        "the chat template's way of calling tools is not known; set model.tool_format to "
        f"{' or '.join(FORMATS)}"
    )


def _json_call(text: str) -> ToolCall:
    try:
        call = read_json(text)
    except ValueError as error:
        return ToolCall("", "", {}, f"the call is not valid JSON: {error}")
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return ToolCall("", "", {}, 'the call must be a JSON object with a "name"')
    return ToolCall.parse("", call["name"], call.get("arguments", call.get("parameters", {})))


def _with_parsed_arguments(message: Message) -> Message:
    """Templates take arguments as an object, where OpenAI's clients send a string."""
    calls = [
        call.as_json() | {"function": {"name": call.name, "arguments": call.arguments}}
        for call in ToolCall.all_in(message)
    ]
    if calls:
        return message | {"content": message.get("content") or "", "tool_calls": calls}
    return {key: value for key, value in message.items() if key != "tool_calls"}


def _only_text_parameter(function: dict[str, Any]) -> str | None:
    properties = (function.get("parameters") or {}).get("properties", {})
    texts = [name for name, schema in properties.items() if schema.get("type") == "string"]
    return texts[0] if len(properties) == len(texts) == 1 else None
