"""Tasks from CSV and TSV. Every value is text, exactly as written."""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from agentic_rl.core.errors import UserError
from agentic_rl.data.csv_dialect import find_dialect
from agentic_rl.data.store import Numbered

_TOTAL = re.compile(r"\s*((grand )?totals?|sum|合计|总计)\W*", re.IGNORECASE)


class AnyCaseTask(dict[str, Any]):
    """The keys are the header's own, and a name in another case finds them too."""

    def __missing__(self, key: str) -> Any:
        if (own := self._own(key)) is None:
            raise KeyError(key)
        return self[own]

    def __contains__(self, key: object) -> bool:
        return self._own(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __or__(self, other: Any) -> Any:
        return AnyCaseTask({**self, **other})

    def _own(self, key: object) -> str | None:
        return next((own for own in self if own.casefold() == str(key).casefold()), None)


def read_csv(file: TextIO, path: Path, warn: Callable[[str], None]) -> Iterator[Numbered]:
    dialect = find_dialect(file, path, warn)
    titles = dialect.title_rows()
    rows = islice(dialect.rows(), titles, None)
    header = _Header(path, *next(rows, (0, [])), dialect.delimiter)
    if titles:
        warn(
            f"{path}: line {header.line} is taken for the header ({', '.join(header.names):.100}), "
            "and what is above for a title"
        )
    line, cells = 0, [""]
    for line, cells in rows:
        if not header.is_repeated(line, cells):
            yield line, header.task(line, cells)
    if _TOTAL.fullmatch(cells[0]):
        raise UserError(
            f"{path}, line {line} looks like a row of totals; remove it, or move it up if it is a "
            "task"
        )


class _Header:
    def __init__(self, path: Path, line: int, cells: list[str], delimiter: str) -> None:
        self._path, self.line, self._delimiter = path, line, delimiter
        self.names = [cell.strip() for cell in cells]
        while self.names and not self.names[-1]:
            self.names.pop()
        # pandas leaves its index, the first column, without a name. Others are spacers.
        self._columns = {name: at for at, name in enumerate(self.names) if name or not at}
        self._spacers = [at for at, name in enumerate(self.names) if at and not name]
        self._folded = _folded(self.names)
        for at, name in enumerate(self.names):
            if name and self._columns[name] != at:
                raise UserError(f"{path}, line {line}: two columns have the name {name!r}")

    def is_repeated(self, line: int, cells: list[str]) -> bool:
        """As in files that were joined with `cat`."""
        if cells[0].strip().casefold() not in self._folded:
            return False
        folded = _folded(cells[: len(self.names)])
        if folded != self._folded and sorted(folded) == sorted(self._folded):
            raise UserError(f"{self._path}, line {line}: the header comes again, in another order")
        return folded == self._folded

    def task(self, line: int, cells: list[str]) -> AnyCaseTask:
        if len(cells) < len(self.names) or any(map(str.strip, cells[len(self.names) :])):
            raise UserError(
                f"{self._path}, line {line}: {len(cells)} value(s) under the {len(self.names)} "
                f"column(s) of line {self.line}; a value with {self._delimiter!r} needs quotes"
            )
        for at in self._spacers:
            if cells[at].strip():
                raise UserError(f"{self._path}, line {line}: column {at + 1} has no name")
        return AnyCaseTask({name: cells[at] for name, at in self._columns.items()})


def _folded(cells: list[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]
