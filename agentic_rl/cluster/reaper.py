"""A process that ends all that a run has started on this machine, however the run ends.

Ray's own helpers outlive a killed driver by a minute, and an agent's subprocesses for ever.

The run's processes inherit two marks: a variable, and a random value for RLIMIT_LOCKS. Linux has
ignored that limit since 2.4, and it survives a clean environment, a new session and a dead parent.
"""

import hashlib
import os
import resource
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from agentic_rl.cluster.variables import with_variables

FOLDER_VARIABLE = "AGENTIC_RL_RUN"
_ROUNDS = 200  # a process may start another as it is killed
_ROUND_S = 0.05
_OWNER_POLL_S = 0.5


@contextmanager
def reaping() -> Iterator[None]:
    """Every process that starts inside this ends with it."""
    with reaper() as folder, marking(folder):
        yield


@contextmanager
def reaper(parent: str | None = None, leftovers: str = "") -> Iterator[Path]:
    """Yields a new temporary folder. When this ends, or the process dies, the processes marked with
    the folder are killed. It is then removed, and so are the files that match `leftovers`."""
    folder = tempfile.mkdtemp(prefix=f"agentic_rl-{uuid.uuid4().hex[:12]}", dir=parent)
    with subprocess.Popen(
        [sys.executable, "-m", __name__, folder, leftovers],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={name: value for name, value in os.environ.items() if name != FOLDER_VARIABLE},
        start_new_session=True,  # or a signal to the driver's group would reach it
    ) as process:
        try:
            yield Path(folder)
        finally:
            process.communicate(b"\n")


def marks(folder: Path) -> dict[str, str]:
    """The variables of a marked process. Without the second, a new title overwrites them."""
    return {FOLDER_VARIABLE: str(folder), "SPT_NOENV": "1"}


@contextmanager
def marking(folder: Path) -> Iterator[None]:
    """Marks the processes that start inside this."""
    before, _ = resource.getrlimit(psutil.RLIMIT_LOCKS)
    try:
        with with_variables(marks(folder)):
            mark_children()
            yield
    finally:
        _set_limit(before)


def mark_children() -> None:
    """For a process that has only the variable, as one that a joined Ray has started does."""
    if folder := os.environ.get(FOLDER_VARIABLE):
        _set_limit(_limit_of(folder))


class Process(psutil.Process):
    """A process as it was when this was made."""

    def __init__(self, pid: int) -> None:
        super().__init__(pid)
        facts = self.as_dict(["ppid", "status", "environ"])
        self.parent_pid, self.state = facts["ppid"], facts["status"]
        self.variables: dict[str, str] = facts["environ"] or {}


def living() -> list[Process]:
    found = []
    for pid in psutil.pids():
        with suppress(psutil.NoSuchProcess):
            found.append(Process(pid))
    return [process for process in found if process.state != psutil.STATUS_ZOMBIE]


def with_descendants(roots: Iterable[Process], everyone: Collection[Process]) -> set[Process]:
    found, new = set(), set(roots)
    while new:
        found |= new
        pids = {process.pid for process in new}
        new = {process for process in everyone if process.parent_pid in pids} - found
    return found


def kill_all(find: Callable[[], Collection[Process]]) -> None:
    """Kills what `find` returns, until that is nothing."""
    for _ in range(_ROUNDS):
        if not (processes := find()):
            return
        for process in processes:
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                process.kill()
        time.sleep(_ROUND_S)


def _limit_of(folder: str) -> int:
    return 2**62 + int.from_bytes(hashlib.sha256(os.fsencode(folder)).digest()[:7], "big")


def _set_limit(value: int) -> None:
    _, hard = resource.getrlimit(psutil.RLIMIT_LOCKS)
    with suppress(ValueError, OSError):  # gVisor refuses, and the variable must do
        resource.setrlimit(psutil.RLIMIT_LOCKS, (value, hard))


def _marked(folder: str) -> set[Process]:
    everyone, limit = living(), _limit_of(folder)

    def is_marked(process: Process) -> bool:
        with suppress(psutil.Error, OSError):
            if process.rlimit(psutil.RLIMIT_LOCKS)[0] == limit:
                return True
        return process.variables.get(FOLDER_VARIABLE) == folder

    return with_descendants(filter(is_marked, everyone), everyone)


def _wait_for(owner: psutil.Process) -> None:
    """The pipe alone will not do, as a fork of the owner keeps it open."""
    with suppress(psutil.NoSuchProcess):
        while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
            if select.select([sys.stdin], [], [], _OWNER_POLL_S)[0]:
                return


def _main(folder: str, leftovers: str) -> None:
    # With no mark and no parent it is spared by other reapers, and by Ray, which kills an actor's
    # children.
    _set_limit(resource.RLIM_INFINITY)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler sends it to every process
    owner = psutil.Process(os.getppid())
    if os.fork():
        return
    _wait_for(owner)
    kill_all(lambda: _marked(folder))
    shutil.rmtree(folder, ignore_errors=True)
    for file in Path("/").glob(leftovers.lstrip("/")) if leftovers else ():
        file.unlink(missing_ok=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
