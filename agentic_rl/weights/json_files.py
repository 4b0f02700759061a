"""The JSON files of a model folder."""

import json
from pathlib import Path
from typing import Any

from agentic_rl.errors import UserError


def read_object(file: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        value = json.loads(file.read_bytes()) if file.exists() else {}
    except (OSError, ValueError) as error:
        raise UserError(f"{file} cannot be read: {error}") from error
    if not isinstance(value, dict):
        raise UserError(f"{file} must hold a JSON object")
    return value


def write_object(file: Path, value: dict[str, Any]) -> None:
    file.write_text(json.dumps(value, indent=2) + "\n")
