"""Finding out how a table was saved: its delimiter, its quoting, and any title above it."""

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TextIO

from agentic_rl.core.errors import UserError
from agentic_rl.data.store import MAX_ROW_BYTES, too_large

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 100
_PLAIN_NAME = re.compile(r"\s*([^\W\d][\w.-]*( \w+){0,2})?\s*")


@dataclass(frozen=True)
class Dialect:
    file: TextIO
    path: Path
    delimiter: str
    has_quoting: bool = True
    is_spaced: bool = False  # a blank follows each delimiter

    def lines(self) -> Iterator[str]:
        """From the start. Files that were joined with `cat` keep each part's byte-order mark."""
        self.file.seek(0)
        return (line.removeprefix("\ufeff") for line in self.file)

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each with its first line; without the blank ones, and Excel's `sep=`."""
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
        """Leading rows with one value, above a table that is wider."""
        sample = self.sample()
        widths = [sum(bool(cell.strip()) for cell in cells) for cells in sample]
        first = next((index for index, width in enumerate(widths) if width > 1), 0)
        below = sample[first + 1 :]
        is_table = 2 * sum(len(cells) == len(sample[first]) for cells in below) > len(below)
        return first if is_table and _is_title_of(sample[0], sample[first]) else 0

    def table(self) -> list[list[str]]:
        """The header, then the first rows."""
        return self.sample()[self.title_rows() :] or [[]]


def find_dialect(file: TextIO, path: Path, warn: Callable[[str], None]) -> Dialect:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    declared = re.fullmatch(r"sep=(.)\s*", file.readline(16))
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    delimiters = declared[1] if declared else usual + _DELIMITERS
    dialect = max((Dialect(file, path, delimiter) for delimiter in delimiters), key=_fit)
    later_names = dialect.table()[0][1:]
    is_spaced = bool(later_names) and all(name.startswith(" ") for name in later_names)
    return replace(dialect, is_spaced=is_spaced, has_quoting=_has_quoting(dialect, warn))


def _fit(dialect: Dialect) -> tuple[int, int]:
    """More is better: the rows that are as wide as the header, and then fewer title rows."""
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


def _has_quoting(dialect: Dialect, warn: Callable[[str], None]) -> bool:
    """Many programs write TSV without quoting. Every line is then a whole row."""
    if dialect.delimiter != "\t":
        return True
    tabs = {line.count("\t") for line in dialect.lines() if line.strip()}
    if len(tabs) != 1 or tabs == {0}:
        return True
    try:
        joined = [line for line, cells in dialect.rows() if "\n" in "".join(cells)]
    except UserError:
        warn(f"{dialect.path} does not quote as a spreadsheet does, so its quotes are kept as text")
        return False
    if joined:
        raise UserError(
            f"{dialect.path}, line {joined[0]}: this quote may open a value of several lines, or "
            "be plain text; save the file with commas, or as JSON Lines"
        )
    return True
