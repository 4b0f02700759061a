"""Each pass's tasks on disk, so that models which share a folder are sure to see the same."""

import fcntl
import json
from pathlib import Path

from agentic_rl.core.episode import Task
from agentic_rl.core.errors import UserError
from agentic_rl.core.memo import fingerprint
from agentic_rl.data.order import TaskOrder
from agentic_rl.loop.files import write_lines, writing

_SHARED_FILE, _APPENDED_FILE = "shuffled_data.jsonl", "appended_data.jsonl"


def check_epochs(folder: Path, tasks: TaskOrder, source: str) -> None:
    """Refuse tasks that do not begin with those that the folder's models have learned from."""
    if not (saved := _first_epoch(folder)):
        return
    if len(saved) > tasks.per_epoch:
        change = f"it had {len(saved)} tasks, and now has {tasks.per_epoch}"
    else:
        first = tasks.first(len(saved))
        lines = (n for n, row in enumerate(saved) if fingerprint(row) != fingerprint(first[n]))
        if (line := next(lines, None)) is None:
            return
        change = f"line {line + 1} differs"
    raise UserError(
        f"data.train: {source} no longer gives the tasks in {folder / 'epoch_0' / _SHARED_FILE}: "
        f"{change}. Restore it, with run.seed and data.shuffle, or choose another run.dir"
    )


def write_epochs(folder: Path, tasks: TaskOrder, positions: int, run_dir: Path) -> None:
    """Epochs with appended tasks depend on a model's progress, so go in its own `run_dir`."""
    with writing(folder), (folder / ".epochs.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # another model's run may be starting too
        if not (shared := len(_first_epoch(folder))):
            for unused in folder.glob(f"epoch_*/{_SHARED_FILE}"):
                unused.unlink()
        for epoch in tasks.epochs(positions):
            shared = shared or (epoch.growth[0][1] if epoch.growth else epoch.size)
            is_shared = not epoch.growth and epoch.size == shared
            place = f"epoch_{epoch.number}"
            file = folder / place / _SHARED_FILE if is_shared else run_dir / place / _APPENDED_FILE
            if not (is_shared and file.exists()):
                write_lines(file, (tasks[epoch.start + row] for row in range(epoch.size)))


def _first_epoch(folder: Path) -> list[Task]:
    """Empty until a model has finished a step, and if it is damaged, so that it is written anew."""
    file = folder / "epoch_0" / _SHARED_FILE
    if not file.exists() or not (any(folder.glob("step_1")) or any(folder.glob("*/step_1"))):
        return []
    try:
        return [json.loads(line) for line in file.read_bytes().splitlines()]
    except ValueError:
        return []  # each run's own fingerprints still guard its tasks
