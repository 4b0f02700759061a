"""Typing an argument by the tool's schema, for formats that write strings without quotes."""

import ast
import json
import re
from typing import Any

from agentic_rl.core.tool_call import read_json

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
    types = _types(parameters.get("properties", {}).get(key), parameters)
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


def _types(schema: Any, root: dict[str, Any]) -> set[str]:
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
    """Some of Qwen's templates write values as Python does, so their models do too."""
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
