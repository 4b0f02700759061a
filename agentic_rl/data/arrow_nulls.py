"""Undoing what Arrow does to conversations: it gives each object the keys of all, as nulls.

A call to `search(query)` would otherwise gain `"url": null` from a row that calls `read(url)`.
"""

from typing import Any

import pyarrow as pa

_TOOL_COLUMNS = ("tools", "functions")
_ROLE_KEYS = {"role", "from"}


def without_added_nulls(columns: dict[str, list[Any]], schema: pa.Schema) -> dict[str, list[Any]]:
    """A batch of rows, by column, with no null fields in its tools or inside its messages."""
    restored = dict(columns)
    for name, values in columns.items():
        kind = schema.field(name).type
        if name in _TOOL_COLUMNS:
            restored[name] = [_restored(value, kind) for value in values]
        elif _holds_messages(kind):
            fields = kind.value_type
            restored[name] = [row and [_message(m, fields) for m in row] for row in values]
    return restored


def _holds_messages(kind: pa.DataType) -> bool:
    item = getattr(kind, "value_type", None)
    return isinstance(item, pa.StructType) and any(field.name in _ROLE_KEYS for field in item)


def _message(message: dict[str, Any] | None, fields: pa.StructType) -> dict[str, Any] | None:
    """Its own keys stay, as `"content": null` is usual beside a tool call."""
    return message and {k: _restored(v, fields.field(k).type) for k, v in message.items()}


def _restored(value: Any, kind: pa.DataType) -> Any:
    """Only structs gain nulls. Those in JSON text or in a map are the row's own."""
    if isinstance(value, dict) and isinstance(kind, pa.StructType):
        return {k: _restored(v, kind.field(k).type) for k, v in value.items() if v is not None}
    if isinstance(value, list) and isinstance(kind, pa.MapType):
        return {key: _restored(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_restored(item, kind.value_type) for item in value]
    return value
