"""Tasks on disk, so that a file of any size takes 16 bytes of memory a row."""

import os
import pickle
import tempfile
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import Any

from agentic_rl.core.episode import Task
from agentic_rl.errors import UserError

MAX_ROW_BYTES = 16 * 2**20
Numbered = tuple[int, Task]  # with the line or row at which it starts


class TaskStore(Sequence[Task]):
    """A copy of the tasks in a temporary file, so that editing theirs does not affect a run."""

    def __init__(self) -> None:
        self.original: Sequence[Task] | None = None  # what these were made from, one for one
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends, self._numbers = array("q", [0]), array("q")
        self._sources: list[tuple[int, str, str]] = []  # each one's first task, name and unit

    def add(self, rows: Iterable[Numbered], source: str, unit: str) -> None:
        self._sources.append((len(self), source, unit))
        for number, task in rows:
            self._numbers.append(number)
            self._ends.append(self._ends[-1] + self._write(task))
        self._file.flush()

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(position := range(len(self))[index], range):
            return [self[each] for each in position]
        start, end = self._ends[position : position + 2]
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))

    def place(self, index: int) -> str:
        _, source, unit = self._sources[bisect_right(self._sources, index, key=lambda s: s[0]) - 1]
        if self.original:
            return place_of(self.original, index, source)
        return f"{source}, {unit} {self._numbers[index]}"

    def _write(self, task: Task) -> int:
        try:
            data = pickle.dumps(task)
        except RecursionError:
            raise UserError(f"{self.place(len(self) - 1)}: the task is nested too deeply") from None
        if len(data) > MAX_ROW_BYTES:
            raise UserError(too_large(self.place(len(self) - 1)))
        try:
            return self._file.write(data)
        except OSError as error:
            raise UserError(
                f"{self._sources[-1][1]} cannot be copied to {tempfile.gettempdir()}: "
                f"{error.strerror}; set TMPDIR to a folder with more room"
            ) from error


def too_large(place: str) -> str:
    return f"{place}: a task may have at most {MAX_ROW_BYTES // 2**20} MiB"


def place_of(tasks: Sequence[Task], index: int, source: str) -> str:
    """Where a task is, for an error message, as in "train.csv, line 7"."""
    return tasks.place(index) if isinstance(tasks, TaskStore) else f"{source}, row {index + 1}"


def derived(original: Sequence[Task], rows: Iterable[Task], source: str) -> TaskStore:
    """A store of `rows`, made one for one from `original`, whose line numbers they keep."""
    store = TaskStore()
    store.original = original
    store.add(enumerate(rows), source, "row")
    return store
