"""Tasks from CSV and TSV, as spreadsheets save them. Every value is text, exactly as written."""

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from agentic_rl.core.errors import UserError
from agentic_rl.data.store import MAX_ROW_BYTES, Numbered

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 100
_Row = tuple[int, list[str]]  # with the line at which it starts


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
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    delimiter = _delimiter(file, path)
    titles = _title_rows(_sample(file, path, delimiter))
    rows = islice(_rows(file, path, delimiter), titles, None)
    header_line, header = next(rows, (0, []))
    names = _names(header, f"{path}, line {header_line}")
    if titles:
        warn(f"{path}: line {header_line} is taken for the header, and what is above for a title")
    for line, cells in rows:
        if [cell.lstrip("\ufeff") for cell in cells] == header:  # files joined with `cat`
            continue
        if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
            raise UserError(
                f"{path}, line {line}: {len(cells)} value(s) under the {len(names)} column(s) of "
                f"line {header_line}; a value that holds {delimiter!r} needs quotes"
            )
        yield line, AnyCaseTask(zip(names, cells, strict=False))


def _rows(file: TextIO, path: Path, delimiter: str) -> Iterator[_Row]:
    """From the start of the file, without the blank ones and Excel's `sep=` line."""
    reader, line = csv.reader(_rewound(file), delimiter=delimiter, strict=True), 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and not (line == 1 and cells[0].startswith("sep=")):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: {error}; a quoted value must end with a quote, and have its "
            "own quotes doubled"
        ) from error


def _rewound(file: TextIO) -> TextIO:
    file.seek(0)
    return file


def _sample(file: TextIO, path: Path, delimiter: str) -> list[list[str]]:
    sample = []
    with suppress(UserError):  # a wrong guess; with the right one, the real pass raises it again
        for _, cells in islice(_rows(file, path, delimiter), _SAMPLE_ROWS):
            sample.append(cells)
    return sample


def _delimiter(file: TextIO, path: Path) -> str:
    """The one that gives the most rows as many values as their header. Prose has commas too."""
    if declared := re.fullmatch(r"sep=(.)\s*", _rewound(file).readline(16)):
        return declared[1]

    def fit(delimiter: str) -> tuple[int, int]:
        sample = _sample(file, path, delimiter)
        header, *rows = sample[_title_rows(sample) :] or [[]]
        is_table = len(header) > 1
        return is_table * (1 + sum(len(row) == len(header) for row in rows)), -_title_rows(sample)

    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    return max(usual + _DELIMITERS, key=fit)


def _title_rows(sample: list[list[str]]) -> int:
    """Leading rows with one value, above a table that is wider. Without one, there are none."""
    widths = [sum(bool(cell.strip()) for cell in cells) for cells in sample]
    first = next((index for index, width in enumerate(widths) if width > 1), 0)
    below = sample[first + 1 :]
    is_table = 2 * sum(len(cells) == len(sample[first]) for cells in below) > len(below)
    return first if is_table and _are_names(sample[first]) else 0


def _are_names(cells: list[str]) -> bool:
    """A one-column file has rows that split in two by chance, but not into mere names."""
    return all(re.fullmatch(r"\s*([^\W\d][\w.-]*( \w+){0,2})?\s*", cell) for cell in cells)


def _names(header: list[str], place: str) -> list[str]:
    names = [cell.strip() for cell in header]
    while names and not names[-1]:
        names.pop()
    for index, name in enumerate(names):
        if name in names[:index]:
            raise UserError(f"{place}: two columns have the name {name!r}")
    return names
