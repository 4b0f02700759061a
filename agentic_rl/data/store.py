"""Tasks on disk, so that a file of any size takes 16 bytes of memory a row."""

import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

from agentic_rl.core.episode import Task
from agentic_rl.errors import UserError

MAX_ROW_BYTES = 16 * 2**20
Numbered = tuple[int, Task]  # with the line or row at which it starts


class TaskStore(Sequence[Task]):
    """A copy of the tasks in a temporary file, so that editing theirs does not affect a run."""

    def __init__(self, rows: Iterable[Numbered], source: str, unit: str) -> None:
        self._source, self._unit = source, unit
        self.original: Sequence[Task] | None = None  # a hub's data set that these were made from
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends, self._numbers = array("q", [0]), array("q")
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
        return f"{self._source}, {self._unit} {self._numbers[index]}"

    def _write(self, task: Task) -> int:
        try:
            data = pickle.dumps(task)
        except RecursionError:
            raise UserError(f"{self.place(-1)}: the task is nested too deeply") from None
        if len(data) > MAX_ROW_BYTES:
            raise UserError(too_large(self.place(-1)))
        try:
            return self._file.write(data)
        except OSError as error:
            raise UserError(
                f"{self._source} cannot be copied to {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a folder with more room"
            ) from error


def too_large(place: str) -> str:
    return f"{place}: a task may have at most {MAX_ROW_BYTES // 2**20} MiB"


def place_of(tasks: Sequence[Task], index: int, source: str) -> str:
    """Where a task is, for an error message, as in "train.csv, line 7"."""
    return tasks.place(index) if isinstance(tasks, TaskStore) else f"{source}, row {index + 1}"


def derived(original: Sequence[Task], rows: Iterable[Task], source: str) -> TaskStore:
    """A store of `rows`, made one for one from `original`, whose line numbers they keep."""
    if isinstance(original, TaskStore):
        store = TaskStore(zip(original._numbers, rows, strict=False), source, original._unit)
        store.original = original.original
    else:
        store = TaskStore(enumerate(rows, start=1), source, "row")
        store.original = original
    return store
