"""Formats with a tag for each argument: Qwen3-Coder's, GLM's and DeepSeek's DSML.

Nothing in a value is escaped. So a value ends only at a closing tag that the next argument or the
call's end follows, and a whole call quoted inside a value is passed over.
"""

import ast
import json
import re

# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars)
from typing import Any, ClassVar

from agentic_rl.agents.tool_formats.base import (
    Escape,
    Functions,
    Prompt,
    ToolFormat,
    malformed,
    with_every_field,
)
from agentic_rl.core.episode import Message
from agentic_rl.core.tool_call import ToolCall, ToolSchema, read_json

_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_PYTHON_LITERAL = re.compile(
    r"""True|False|None|"[^"\\]*(?:\\.[^"\\]*)*"?|'[^'\\]*(?:\\.[^'\\]*)*'?""", re.DOTALL
)


def read_value(text: str, key: str, parameters: dict[str, Any]) -> Any:
    """The value that `text` spells for the argument `key`. Raises ValueError if it spells none.

    Where the schema allows a string, the text is that string, unless it spells a value of another
    type that the schema allows.
    """
    types = allowed_types(parameters.get("properties", {}).get(key), parameters)
    if types == {"string"}:
        return text
    try:
        value = _read_json_or_python(text)
    except ValueError:
        if "string" in types:
            return text
        raise
    is_other_type = _TYPE_NAMES[type(value)] in types - {"string"}
    return value if is_other_type or "string" not in types else text


def allowed_types(schema: Any, root: dict[str, Any]) -> set[str]:
    """The JSON types that a schema allows, with integers as numbers. All, if it names none."""
    known = set(_TYPE_NAMES.values())
    types, waiting, followed = set[str](), [schema], set[str]()
    while waiting:
        if not isinstance(schema := waiting.pop(), dict):
            continue
        named = schema.get("type", [])
        for name in named if isinstance(named, list) else [named]:
            types.add("number" if name == "integer" else str(name))
        choices = [schema["const"]] if "const" in schema else schema.get("enum", [])
        types.update(_TYPE_NAMES.get(type(choice), "string") for choice in choices)
        if schema.get("nullable"):
            types.add("null")
        waiting += (part for key in ("anyOf", "oneOf", "allOf") for part in schema.get(key, []))
        if (reference := schema.get("$ref")) and reference not in followed:
            followed.add(reference)
            waiting.append(_referred(reference, root))
    return types if types and types <= known else known


def _referred(reference: str, root: Any) -> Any:
    for step in reference.split("/")[1:]:
        root = root.get(step) if isinstance(root, dict) else None
    return root


def _read_json_or_python(text: str) -> Any:
    """A value in JSON, or in Python as some of Qwen's templates and models write it."""
    try:
        return read_json(text)
    except ValueError:
        return read_json(_PYTHON_LITERAL.sub(_as_json, text))


def _as_json(literal: re.Match[str]) -> str:
    # Only one string at a time goes to Python's parser, which a deep expression can crash.
    try:
        return _PYTHON_WORDS.get(literal[0]) or json.dumps(ast.literal_eval(literal[0]))
    except SyntaxError:
        return literal[0]


class _Grammar:
    """A format's patterns. The first group of `head` is the tool's name, and of `key` the key."""

    def __init__(self, start: str, head: str, key: str, value_end: str, tail: str) -> None:
        self.start, self.head, self.key = re.compile(start), re.compile(head), re.compile(key)
        self.next_key, self.tail = re.compile(rf"\s*{key}"), re.compile(rf"\s*{tail}")
        self.broken_end = re.compile(rf"{tail}|(?={start})|\Z")
        self._in_value = re.compile(
            rf"(?P<quote>{head}\s*{key})|(?P<unquote>{tail})"
            rf"|(?P<end>{value_end}(?=\s*(?:{key}|{tail})))"
        )

    def value_end(self, text: str, at: int) -> re.Match[str] | None:
        """The tag that closes the value which begins at `at`."""
        quoted_calls = 0
        for found in self._in_value.finditer(text, at):
            if found.lastgroup == "quote":
                quoted_calls += 1
            elif found.lastgroup == "unquote":
                quoted_calls = max(quoted_calls - 1, 0)
            elif not quoted_calls:
                return found
        return None


class _XmlFormat(ToolFormat):
    _GRAMMAR: ClassVar[_Grammar]
    _FORM: ClassVar[str]  # shown to a model that wrote something else

    def _split(self, text: str, functions: Functions) -> tuple[str, list[ToolCall]]:
        outside, calls, at = [], [], 0
        while start := self._GRAMMAR.start.search(text, at):
            outside.append(text[at : start.start()])
            call, at = self._read(text, start, functions)
            calls.append(call)
        return "".join([*outside, text[at:]]), calls

    def _read(self, text: str, start: re.Match[str], functions: Functions) -> tuple[ToolCall, int]:
        """The call that begins at `start`, and where it ends."""
        grammar, wrong_form = self._GRAMMAR, f"a call must have the form {self._FORM}"
        if not (head := grammar.head.match(text, start.start())):
            return malformed(wrong_form), self._broken_end(text, start.end())
        name, at, values = head[1], head.end(), []
        while key := grammar.next_key.match(text, at):
            if not (end := grammar.value_end(text, key.end())):
                return malformed(wrong_form, name), len(text)
            values.append((key, text[key.end() : end.start()]))
            at = end.end()
        if not (tail := grammar.tail.match(text, at)):
            return malformed(wrong_form, name), self._broken_end(text, at)
        parameters = functions.get(name, {}).get("parameters") or {}
        try:
            return ToolCall("", name, self._arguments(values, parameters)), tail.end()
        except ValueError as error:
            return malformed(str(error), name), tail.end()

    def _broken_end(self, text: str, at: int) -> int:
        end = self._GRAMMAR.broken_end.search(text, at)
        assert end
        return end.end()

    def _arguments(
        self, values: list[tuple[re.Match[str], str]], parameters: dict[str, Any]
    ) -> dict[str, Any]:
        absent = parameters.get("properties", {}).keys() - {key[1] for key, _ in values}
        arguments = {}
        for key, text in values:
            if key[1] in arguments:
                raise ValueError(f"{key[1]} is given twice")
            if any(inner[1] in absent for inner in self._GRAMMAR.key.finditer(text)):
                raise ValueError(f"the value of {key[1]} is not closed before the next argument")
            try:
                arguments[key[1]] = self._value(key, text, parameters)
            except ValueError as error:
                raise ValueError(f"the value of {key[1]} is not valid JSON: {error}") from None
        return arguments

    def _value(self, key: re.Match[str], text: str, parameters: dict[str, Any]) -> Any:
        return read_value(text, key[1], parameters)


class QwenXml(_XmlFormat):
    """Qwen3-Coder's, and that of Qwen3.5 and later. A value stands on lines of its own."""

    name = "qwen_xml"
    markers = ("</tool_call>", "<parameter=")
    starts = ("<tool_call>", "<function=")
    _FORM = "<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>"
    _GRAMMAR = _Grammar(
        start=r"<tool_call>|<function=",  # Qwen3-Coder often leaves out the first
        head=r"(?:<tool_call>\s*)?<function=([^<>\n]+)>",
        key=r"<parameter=([^<>\n]+)>\n?",
        value_end=r"\n?</parameter>",
        tail=r"</function>\s*(?:</tool_call>|(?=<tool_call>|<function=)|\Z)",
    )

    def prompt(self, messages: list[Message], tools: list[ToolSchema], escape: Escape) -> Prompt:
        return super().prompt(messages, with_every_field(tools), escape)


class Glm(_XmlFormat):
    """The tool format of GLM-4.5 and later."""

    name = "glm"
    ends = ("<|observation|>",)
    markers = ("</tool_call>", "<arg_key>", "</arg_value>")
    starts = ("<tool_call>",)
    _FORM = "<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>"
    _GRAMMAR = _Grammar(
        start=r"<tool_call>",
        head=r'<tool_call>\s*([^\s<>{"]+)',
        key=r"<arg_key>([^<>\n]+)</arg_key>\s*<arg_value>",
        value_end=r"</arg_value>",
        tail=r"</tool_call>",
    )


class DeepSeekDsml(_XmlFormat):
    """The tool format of DeepSeek V3.2 and later, which differ in the outer tag and a space."""

    name = "deepseek"
    markers = ("</｜DSML｜",)
    starts = ("<｜DSML｜",)
    _FORM = "that the system message shows"
    _GRAMMAR = _Grammar(
        start=r"<｜DSML｜(?! ?parameter)",
        head=r'(?:<｜DSML｜ ?\w*calls>\s*)?<｜DSML｜ ?invoke name="([^"<>\n]+)">',
        key=r'<｜DSML｜ ?parameter name="([^"<>\n]+)" string="(true|false)">',
        value_end=r"</｜DSML｜ ?parameter>",
        tail=r"</｜DSML｜ ?invoke>(?:\s*</｜DSML｜ ?\w*calls>)?",
    )

    def _value(self, key: re.Match[str], text: str, parameters: dict[str, Any]) -> Any:
        """The call itself says whether a value is a string."""
        return text if key[2] == "true" else read_json(text)
