"""Tasks from JSON: objects one after another, or an array of them, whatever the file is called."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from agentic_rl.data.shards import format_of
from agentic_rl.data.store import MAX_ROW_BYTES, Numbered, too_large
from agentic_rl.errors import UserError
from agentic_rl.runtime.log import logger

# Files joined with `cat` keep each part's byte-order mark.
_BLANKS = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder()
_CHUNK_CHARS = 2**16
_MAX_ROW_CHARS = 3 * MAX_ROW_BYTES  # JSON's escapes take up to three characters a byte


def read_json(file: TextIO, path: Path) -> Iterator[Numbered]:
    count, task = 0, dict[str, Any]()
    for line, task in _Window(file, path).tasks():
        count += 1
        yield line, task
    file.seek(0)
    if count == 1 and file.read().lstrip().startswith("{"):
        _doubt_a_wrapper(task, path)


def _doubt_a_wrapper(only: dict[str, Any], path: Path) -> None:
    """Refuses or warns of {"data": [...]} or a table by columns, which would pass for one task."""
    if not any(isinstance(value, list | dict) for value in only.values()):
        return
    message = (
        f"{path} is one object, with the keys {', '.join(only):.100}. Save the tasks as an array "
        "of objects; if this is the only task, put [ ] around it"
    )
    if format_of(path) == ".json":
        raise UserError(message)
    logger.warning(message)


class _Window:
    """A file's text from the next task on, which grows only until it holds that task."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._text = ""
        self._position, self._line = 0, 1
        self._columns_before = 0  # of the window's first line

    def tasks(self) -> Iterator[Numbered]:
        had_array = False
        while self._next_character():
            if not self._takes("["):
                yield self._task()
            elif had_array:  # such as a conversation on each line
                raise self._error('a task must be an object, such as {"messages": [...]}')
            else:
                had_array = True
                yield from self._array()

    def _array(self) -> Iterator[Numbered]:
        while not self._takes("]"):
            yield self._task()
            if not self._takes(",") and self._next_character() != "]":
                raise self._error("invalid JSON: a comma or the array's end is missing")

    def _task(self) -> Numbered:
        self._next_character()
        try:
            value, end = self._decode()
        except json.JSONDecodeError as error:
            line = self._line + self._text.count("\n", self._position, error.pos)
            column = error.colno + self._columns_before * (error.lineno == 1)
            raise UserError(
                f"{self._path}, line {line}, column {column}: invalid JSON in the value "
                f"that starts on line {self._line}: {error.msg}"
            ) from error
        except RecursionError:
            raise self._error("the task is nested too deeply") from None
        except ValueError as error:
            raise self._error(f"invalid JSON: {error}") from error
        if not isinstance(value, dict):
            raise self._error(f"a task must be an object, not {value!r:.60}")
        line = self._line
        self._move_to(end)
        return line, value

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                # No token spans lines, so a fault before the window's last line is the file's own.
                if self._text.find("\n", error.pos) >= 0:
                    raise
                if len(self._text) - self._position > _MAX_ROW_CHARS:
                    place = f"{self._path}, line {self._line}"
                    raise UserError(f"{too_large(place)}, and this one has no valid end") from error
                if not self._read_more():
                    raise

    def _read_more(self) -> bool:
        if not (more := self._file.read(max(_CHUNK_CHARS, len(self._text) - self._position))):
            return False
        line_start = self._text.rfind("\n", 0, self._position) + 1
        self._columns_before = self._position - line_start + self._columns_before * (not line_start)
        self._text, self._position = self._text[self._position :] + more, 0
        return True

    def _next_character(self) -> str:
        while True:
            blanks = _BLANKS.match(self._text, self._position)
            assert blanks
            self._move_to(blanks.end())
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _takes(self, character: str) -> bool:
        found = self._next_character() == character
        self._position += found
        return found

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _error(self, cause: str) -> UserError:
        return UserError(f"{self._path}, line {self._line}: {cause}")
