"""Each pass's tasks on disk, so that models which share a folder are sure to see the same."""

import fcntl
import json
from pathlib import Path

from agentic_rl.core.errors import UserError
from agentic_rl.core.memo import fingerprint
from agentic_rl.data.order import TaskOrder
from agentic_rl.loop.files import write_lines, writing


def check_epochs(folder: Path, tasks: TaskOrder, source: str) -> None:
    """Changed tasks are refused: the library would be neither the old data's nor the new's."""
    if not (file := _file(folder, 0)).exists() or not _is_in_use(folder):
        return
    try:
        saved = [json.loads(line) for line in file.read_bytes().splitlines()]
    except ValueError as error:
        raise UserError(f"{file} is damaged: {error}") from error
    if len(saved) != tasks.per_epoch:
        change = f"it had {len(saved)} tasks, and now has {tasks.per_epoch}"
    elif lines := [
        n + 1 for n, row in enumerate(saved) if fingerprint(row) != fingerprint(tasks[n])
    ]:
        change = f"line {lines[0]} differs"
    else:
        return
    raise UserError(
        f"data.train: {source} no longer gives the tasks in {file}: {change}. Restore it, with "
        "run.seed and data.shuffle, or choose another run.dir"
    )


def write_epochs(folder: Path, tasks: TaskOrder, positions: int) -> None:
    with writing(folder), (folder / ".epochs.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # another model's run may be starting too
        for unused in () if _is_in_use(folder) else folder.glob("epoch_*/shuffled_data.jsonl"):
            unused.unlink()
        for epoch, first in enumerate(range(0, positions, tasks.per_epoch)):
            if not (file := _file(folder, epoch)).exists():
                write_lines(file, (tasks[first + row] for row in range(tasks.per_epoch)))


def _is_in_use(folder: Path) -> bool:
    """Whether any model has finished a step."""
    return any(folder.glob("step_1")) or any(folder.glob("*/step_1"))


def _file(folder: Path, epoch: int) -> Path:
    return folder / f"epoch_{epoch}" / "shuffled_data.jsonl"
