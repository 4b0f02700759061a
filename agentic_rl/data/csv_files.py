"""Tasks from CSV and TSV. Every value is text, exactly as written."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from agentic_rl.data.shards import format_of
from agentic_rl.data.store import MAX_ROW_BYTES, Numbered, too_large
from agentic_rl.errors import UserError
from agentic_rl.runtime.log import logger

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 100
_PLAIN_NAME = re.compile(r"\s*([^\W\d][\w.-]*( \w+){0,2})?\s*")
_TOTAL = re.compile(r"\s*((grand )?totals?|sum|合计|总计)\W*", re.IGNORECASE)


@dataclass(frozen=True)
class Dialect:
    file: TextIO
    path: Path
    delimiter: str
    has_quoting: bool = True
    is_spaced: bool = False  # a blank follows each delimiter

    def lines(self) -> Iterator[str]:
        """All lines, without the byte-order marks that files joined with `cat` keep."""
        self.file.seek(0)
        return (line.removeprefix("\ufeff") for line in self.file)

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """The rows with their line numbers, without blank rows and Excel's `sep=`."""
        reader = csv.reader(
            self.lines(),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.has_quoting else csv.QUOTE_NONE,
            skipinitialspace=self.is_spaced,
            strict=True,
        )
        line = 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)) and not (line == 1 and cells[0].startswith("sep=")):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            place = f"{self.path}, line {line}"
            cause = too_large(place) if "field limit" in str(error) else f"{place}: {error}"
            raise UserError(
                f"{cause}; a quoted value must end with a quote, and have its own quotes doubled"
            ) from error

    def sample(self) -> list[list[str]]:
        sample = []
        with suppress(UserError):  # a wrong guess; with the right one, the real pass raises it
            for _, cells in islice(self.rows(), _SAMPLE_ROWS):
                sample.append(cells)
        return sample

    def title_rows(self) -> int:
        """The number of leading rows with one value, above a table that is wider."""
        sample = self.sample()
        widths = [sum(bool(cell.strip()) for cell in cells) for cells in sample]
        first = next((index for index, width in enumerate(widths) if width > 1), 0)
        below = sample[first + 1 :]
        is_table = 2 * sum(len(cells) == len(sample[first]) for cells in below) > len(below)
        return first if is_table and _is_title_of(sample[0], sample[first]) else 0

    def table(self) -> list[list[str]]:
        """The header, then the first rows."""
        return self.sample()[self.title_rows() :] or [[]]


def find_dialect(file: TextIO, path: Path) -> Dialect:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    declared = re.fullmatch(r"sep=(.)\s*", file.readline(16))
    usual = "\t" if format_of(path) == ".tsv" else ","
    delimiters = declared[1] if declared else usual + _DELIMITERS
    dialect = max((Dialect(file, path, delimiter) for delimiter in delimiters), key=_fit)
    later_names = dialect.table()[0][1:]
    is_spaced = bool(later_names) and all(name.startswith(" ") for name in later_names)
    return replace(dialect, is_spaced=is_spaced, has_quoting=_has_quoting(dialect))


def _fit(dialect: Dialect) -> tuple[int, int]:
    """A score to maximise: the rows as wide as the header, and then fewer title rows."""
    header, *rows = dialect.table()
    matching = 1 + sum(len(row) == len(header) for row in rows) if len(header) > 1 else 0
    return matching, -dialect.title_rows()


def _is_title_of(title: list[str], header: list[str]) -> bool:
    """False if `title` is rather the header of a single column, whose text has delimiters."""
    if not title[0].strip():  # the index that pandas writes
        return False
    if len(title) == len(header):  # a spreadsheet pads every row to the same width
        return not any(re.match(r"\s*[-+]?\d", cell) for cell in header)
    is_prose = title[0].strip().isidentifier() and header[-1].startswith(" ")
    return not is_prose and all(map(_PLAIN_NAME.fullmatch, header))


def _has_quoting(dialect: Dialect) -> bool:
    """Whether quotes enclose values. Many programs write TSV without, one row to a line."""
    if dialect.delimiter != "\t":
        return True
    tabs = {line.count("\t") for line in dialect.lines() if line.strip()}
    if len(tabs) != 1 or tabs == {0}:
        return True
    try:
        joined = [line for line, cells in dialect.rows() if "\n" in "".join(cells)]
    except UserError:
        logger.warning(
            f"{dialect.path} does not quote as a spreadsheet does, so its quotes are kept as text"
        )
        return False
    if joined:
        raise UserError(
            f"{dialect.path}, line {joined[0]}: this quote may open a value of several lines, or "
            "be plain text; save the file with commas, or as JSON Lines"
        )
    return True


class AnyCaseTask(dict[str, Any]):
    """A task whose keys are spelled as in the header, and can be looked up in any case."""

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


def read_csv(file: TextIO, path: Path) -> Iterator[Numbered]:
    dialect = find_dialect(file, path)
    titles = dialect.title_rows()
    rows = islice(dialect.rows(), titles, None)
    header = _Header(path, *next(rows, (0, [])), dialect.delimiter)
    if titles:
        logger.warning(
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
        """Whether a row repeats the header, as in files that were joined with `cat`."""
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
