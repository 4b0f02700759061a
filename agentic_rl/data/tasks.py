"""Reading tasks from a file or a hub data set. A row reaches the agent unchanged."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentic_rl.core.episode import Task
from agentic_rl.core.errors import UserError


@dataclass(frozen=True)
class HubDataset:
    name: str
    subset: str | None
    split: str

    def __str__(self) -> str:
        return ":".join(part for part in (self.name, self.subset, self.split) if part)


def read_tasks(source: Path | HubDataset) -> Sequence[Task]:
    tasks = _read_hub(source) if isinstance(source, HubDataset) else _read_file(source)
    if not len(tasks):
        raise UserError(f"{source} holds no tasks")
    return tasks


def _read_file(path: Path) -> Sequence[Task]:
    if (reader := _READERS.get(path.suffix.lower())) is None:
        raise UserError(f"{path}: a task file must end in {', '.join(_READERS)}")
    try:
        return reader(path)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error}") from error


def _read_json(path: Path) -> list[Task]:
    """Either one array of objects or one object after another, whatever the file is called."""
    text = _read_text(path)
    decoder = json.JSONDecoder()
    tasks: list[Task] = []
    end = 0
    while (start := _skip_blanks(text, end)) < len(text):
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            first_line = text.count("\n", 0, start) + 1
            raise UserError(
                f"{path}, line {error.lineno}, column {error.colno}: invalid JSON in the value "
                f"that starts on line {first_line}: {error.msg}"
            ) from error
        for row in value if isinstance(value, list) else [value]:
            if not isinstance(row, dict):
                line = text.count("\n", 0, start) + 1
                raise UserError(f"{path}, line {line}: a task must be an object, not {row!r:.60}")
            tasks.append(row)
    return tasks


def _skip_blanks(text: str, position: int) -> int:
    # Files joined with `cat` keep each part's byte-order mark.
    while position < len(text) and (text[position].isspace() or text[position] == "\ufeff"):
        position += 1
    return position


def _read_text(path: Path) -> str:
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not {error.encoding}; save it as UTF-8") from error


def _read_parquet(path: Path) -> list[Task]:
    import pyarrow.parquet

    try:
        rows: list[Task] = pyarrow.parquet.read_table(path).to_pylist()
    except pyarrow.ArrowInvalid as error:
        raise UserError(f"{path} is not a Parquet file: {error}") from error
    return rows


def _read_hub(source: HubDataset) -> Any:
    import datasets

    try:
        return datasets.load_dataset(source.name, source.subset, split=source.split)
    except Exception as error:  # the hub's client has no common base for its errors
        raise UserError(
            f"the data set {source} cannot be loaded ({type(error).__name__}: {error}). "
            "Without access to the hub, give the path of a local file"
        ) from error


_READERS: dict[str, Callable[[Path], list[Task]]] = {
    ".jsonl": _read_json,
    ".json": _read_json,
    ".ndjson": _read_json,
    ".parquet": _read_parquet,
}
