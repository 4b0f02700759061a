"""What a run that learns a library keeps on disk, so that a resume pays for nothing twice."""

import asyncio
import fcntl
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from agentic_rl.agents.library import LIBRARY_FILE, Lessons, read_library
from agentic_rl.core.episode import Episode, Group, Task
from agentic_rl.core.loop import GroupRequest
from agentic_rl.core.model import Stored
from agentic_rl.data.order import TaskOrder
from agentic_rl.errors import UserError
from agentic_rl.loop.episode_json import as_json, from_json
from agentic_rl.runtime.files import write_json, write_lines, writing
from agentic_rl.runtime.log import logger
from agentic_rl.runtime.response_cache import ResponseCache, fingerprint

_SHARED_FILE, _APPENDED_FILE = "shuffled_data.jsonl", "appended_data.jsonl"
_OUTAGE = "ApiDownError"


@dataclass
class LibraryFolder:
    """Step N starts from, and works in, the folder `step_{N-1}`."""

    run_dir: Path
    lessons: Lessons

    def finish_step(self, step: int, lessons: Lessons, workings: dict[str, Any]) -> None:
        """Takes the step's new lessons, and keeps what led to them for the user to read."""
        for name, value in (workings | {LIBRARY_FILE: self.lessons}).items():
            write = write_lines if name.endswith(".jsonl") else write_json
            write(self.run_dir / f"step_{step - 1}" / name, value)
        write_json(self.run_dir / f"step_{step}" / LIBRARY_FILE, lessons)
        self.lessons = lessons

    def trainable(self) -> dict[str, Stored]:
        return {"library": self}

    async def export(self, folder: Path) -> None:
        await self.save(folder)

    async def save(self, folder: Path) -> None:
        write_json(folder / LIBRARY_FILE, self.lessons)

    async def load(self, folder: Path) -> None:
        """From the step's own file if it is there, as that is the one that a user would edit."""
        own = self.run_dir / f"step_{int(folder.parent.name.removeprefix('step_'))}" / LIBRARY_FILE
        is_blank = own.exists() and not own.read_bytes().strip(b"\0")  # as a power cut leaves it
        if is_blank:
            logger.warning(f"{own} is blank, so the library is restored from the checkpoint")
        is_sound = own.exists() and not is_blank
        self.lessons = read_library(own if is_sound else folder / LIBRARY_FILE)
        if not is_sound:
            write_json(own, self.lessons)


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


@dataclass
class RememberedRollouts:
    """`Rollouts` that save each episode, and reuse it when it is asked for again.

    So a group of another size keeps the members that it has. A failure is tried again.
    """

    run: Callable[[GroupRequest, int], Awaitable[Episode]]
    cache: ResponseCache
    circumstances: Callable[[], object]  # all that an episode depends on, beside its request
    reused: int = 0

    def start(self, requests: list[GroupRequest]) -> list[asyncio.Future[Group]]:
        return [asyncio.create_task(self._group(request)) for request in requests]

    async def _group(self, request: GroupRequest) -> Group:
        return Group(
            await asyncio.gather(*(self._episode(request, m) for m in range(request.size)))
        )

    async def _episode(self, request: GroupRequest, member: int) -> Episode:
        settings = request.settings.as_json()
        asked = (request.task, settings, request.seed, request.first_member + member)
        key = ("episode", self.circumstances(), asked)
        if saved := self.cache.get(key):
            self.reused += 1
            return replace(from_json(saved), task=request.task)
        episode = (await self.run(request, member)).without_versions()
        if not episode.failure:
            self.cache.put(key, as_json(episode))
        elif episode.failure.cause == _OUTAGE and not self.cache.get(("outage", key)):
            self.cache.put(("outage", key), True)  # a second time, it is that episode's own fault
            raise UserError(f"{episode.failure.detail.splitlines()[-1]}; the same command resumes")
        return episode
