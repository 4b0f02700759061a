"""A process that ends all that a run has started on this machine, however the driver goes.

Ray's own helpers outlive a killed driver by a minute, and an agent's subprocesses for ever.
"""

import subprocess
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from agentic_rl.cluster.variables import with_variables

_MARK = "AGENTIC_RL_RUN"
_ROUNDS = 100  # a process may start another as it is killed


@contextmanager
def reaping() -> Iterator[None]:
    """A process that starts inside this ends with it, and is known by a variable it inherits."""
    mark = uuid.uuid4().hex
    command = [sys.executable, "-m", __name__, mark]
    with (
        # In a session of its own, a signal to the driver's group does not reach it.
        subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True),
        # Without the second, a process that sets its title overwrites its variables.
        with_variables({_MARK: mark, "SPT_NOENV": "1"}),
    ):
        yield


def _marked(mark: str) -> set[psutil.Process]:
    """With their descendants, which may have been given other variables."""
    found = set()
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get(_MARK) == mark:
            with suppress(psutil.NoSuchProcess):
                found |= {process, *process.children(recursive=True)}
    return found


def _reap(mark: str) -> None:
    sys.stdin.read()  # ends when the driver closes it, or dies
    for _ in range(_ROUNDS):
        if not (processes := _marked(mark)):
            return
        for process in processes:
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                process.kill()
        psutil.wait_procs(processes, timeout=0.1)


if __name__ == "__main__":
    _reap(sys.argv[1])
