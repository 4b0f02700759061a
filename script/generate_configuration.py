#!/usr/bin/env python3
"""Rewrites the tables of docs/configuration.md from the config's schema.

The schema gives the keys, their order, defaults and values. The page keeps its prose and each key's
meaning; a new key gets an empty meaning to fill in, and a new section gets a table at the end.
"""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from agentic_rl.config.schema import Config

PAGE = Path(__file__).resolve().parents[1] / "docs/configuration.md"
HEADER = "| Key | Default | Values | Meaning |\n|---|---|---|---|\n"
TABLE = re.compile(r"^\| Key \|.*\n(?:\|.*\n)+", re.MULTILINE)
ROW = re.compile(r"^\| `(\w+)\.(\w+)` \|.*\| ?(.*?) ?\|$", re.MULTILINE)
SET_BY_THE_LOADER = {"run.dir": "`runs/NAME`"}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
KINDS = {"string": "text", "array": "list", "object": "mapping", "boolean": "boolean"}
Schema = dict[str, Any]


def generate(page: str) -> str:
    models = Config.model_fields.items()
    sections = {name: field.annotation.model_json_schema() for name, field in models}
    meanings = {f"{section}.{name}": meaning for section, name, meaning in ROW.findall(page)}

    def table(names: list[str]) -> str:
        keys = {
            f"{name}.{key}": field
            for name in names
            for key, field in sections[name]["properties"].items()
        }
        return HEADER + "".join(row(key, keys[key], meanings.get(key, "")) for key in keys)

    def sections_in(text: str) -> list[str]:
        return [name for name in sections if f"\n| `{name}." in text]

    added = [name for name in sections if name not in sections_in(page)]
    page = TABLE.sub(lambda old: table(sections_in(old[0])), page)
    return page + "".join(f"\n## {name.capitalize()}\n\n{table([name])}" for name in added)


def row(key: str, field: Schema, meaning: str) -> str:
    default = f"`{as_yaml(field['default'])}`" if "default" in field else "required"
    return f"| `{key}` | {SET_BY_THE_LOADER.get(key, default)} | {values(field)} | {meaning} |\n"


def as_yaml(value: Any) -> str:
    if isinstance(value, str):
        return value if yaml.safe_load(value) == value else json.dumps(value)
    return f"{value:g}".replace("e-0", "e-") if isinstance(value, float) else json.dumps(value)


def values(field: Schema) -> str:
    if "anyOf" in field:
        return ", ".join(map(values, field["anyOf"]))
    if "enum" in field or "const" in field:
        return ", ".join(f"`{value}`" for value in field.get("enum") or [field["const"]])
    if field["type"] == "null":
        return "`null`"
    if "enum" in field.get("items", {}):
        return f"list of {values(field['items'])}"
    kind = "path" if field.get("format") == "path" else KINDS.get(field["type"], field["type"])
    limits = [f"{sign} {field[name]:g}" for name, sign in BOUNDS.items() if name in field]
    return f"{kind} {' and '.join(limits)}".strip()


if __name__ == "__main__":
    PAGE.write_text(generate(PAGE.read_text()))
