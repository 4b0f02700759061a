"""Reading a run directory that may be incomplete, damaged, or being written."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import yaml

from agentic_rl.core.advantages import Advantages
from agentic_rl.errors import UserError
from agentic_rl.runtime.redaction import without_secrets

REPORT_FILE = "report.html"
TOKENIZER_FILE = "tokenizer.json"
TIMELINE_FILE = "traces/timeline.jsonl"
_Row = dict[str, Any]
_DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    RecursionError,
    OverflowError,
)


class RunFiles:
    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder; give the run.dir of a run")
        if not any((folder / name).exists() for name in ("config.yaml", "metrics.jsonl")):
            inner = min(folder.glob("*/metrics.jsonl"), default=None)
            hint = f". {inner.parent} is one" if inner else ""
            raise UserError(f"{folder} is not a run: it has no config.yaml or metrics.jsonl{hint}")
        self.folder = folder
        self.problems: dict[Path, str] = {}  # the first of each file, for the page to show
        self.config = self._config()
        if (run_format := self.config.get("versions.run_format", "1")) != "1":
            raise UserError(f"{folder} has format {run_format}; upgrade agentic_rl to read it")

    @contextmanager
    def reading(self, file: Path, line: int | None = None) -> Iterator[None]:
        """Catches an error in reading the file, and notes it among the `problems`."""
        try:
            yield
        except (*_DAMAGE, BadZipFile, yaml.YAMLError) as error:
            self.note(file, f"{type(error).__name__}: {error}", line)

    def note(self, file: Path, cause: str, line: int | None = None) -> None:
        place = os.path.relpath(file, self.folder) + ("" if line is None else f", line {line + 1},")
        self.problems.setdefault(file, f"{place} could not be read ({cause:.200})")

    def metrics(self) -> list[_Row]:
        return list(self.rows("metrics.jsonl", _numbers).values())

    def rows(self, name: str, read: Callable[[_Row], _Row]) -> dict[int, _Row]:
        """A file's rows by step, in order. A last line that is cut short is not yet a row."""
        file, rows = self.folder / name, {}
        with self.reading(file):
            lines = file.read_bytes().split(b"\n") if file.exists() else []
            for number, line in enumerate(lines):
                is_whole = number < len(lines) - 1 or line.count(b"{") == line.count(b"}") > 0
                if line.strip() and is_whole:
                    with self.reading(file, number):
                        row = read(json.loads(line))
                        rows[int(row["step"])] = row
        return dict(sorted(rows.items()))

    def steps(self, kind: str) -> dict[int, Path]:
        """The files of `episodes` or `eval`, in order."""
        files = (self.folder / kind).glob("step_*.jsonl")
        numbered = ((file.stem.removeprefix("step_"), file) for file in files)
        return dict(sorted((int(step), file) for step, file in numbered if step.isdecimal()))

    def advantages(self, step: int) -> Advantages | None:
        if (file := self.folder / f"advantages/step_{step:06d}.npz").exists():
            with self.reading(file):
                return Advantages.load(file)
        return None

    def _config(self) -> dict[str, str]:
        if (file := self.folder / "config.yaml").exists():
            with self.reading(file):
                return dict(_flat(without_secrets(yaml.safe_load(file.read_bytes()))))
        return {}


def _numbers(row: _Row) -> _Row:
    return {key: value for key, value in row.items() if isinstance(value, int | float)}


def _flat(section: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in section.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, default=str)
            yield f"{prefix}{key}", text
