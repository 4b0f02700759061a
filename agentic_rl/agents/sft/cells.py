"""A row's values, as JSON, Parquet and CSV each hold them."""

import json
import math
from collections.abc import Mapping
from typing import Any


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
