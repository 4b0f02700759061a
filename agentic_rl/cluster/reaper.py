"""A process that ends all that a run has started, however the driver goes.

Ray's own helpers outlive a killed driver by a minute, and an agent's subprocesses for ever.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_MARK = "AGENTIC_RL_SCRATCH"


@contextmanager
def reaped_scratch() -> Iterator[tuple[str, dict[str, str]]]:
    """A new folder, and variables. The folder and each process that inherits them end with this."""
    folder = tempfile.mkdtemp(prefix="agentic_rl-")
    command = [sys.executable, "-m", __name__, folder]
    # In a session of its own, a signal to the driver's group does not reach it.
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        # Otherwise a process that sets its title overwrites its variables.
        yield folder, {_MARK: folder, "SPT_NOENV": "1"}


def _marked(folder: str) -> set[psutil.Process]:
    """With their descendants, which may have been given other variables."""
    found = set()
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get(_MARK) == folder:
            with suppress(psutil.NoSuchProcess):
                found |= {process, *process.children(recursive=True)}
    return found


def _reap(folder: str) -> None:
    driver = os.getppid()
    sys.stdin.read()  # ends when the driver closes it, or dies
    for _ in range(100):  # a process may start another as it is killed
        if not (processes := {p for p in _marked(folder) if p.pid != driver}):
            break
        for process in processes:
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                process.kill()
        psutil.wait_procs(processes, timeout=0.1)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _reap(sys.argv[1])
