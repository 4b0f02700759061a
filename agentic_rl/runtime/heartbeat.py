"""How a process shows the watchdog that it is making progress, and where it is if it is not."""

import faulthandler
import mmap
import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

FILE_VARIABLE = "AGENTIC_RL_HEARTBEAT"  # a process and its children share one file
STACK_SIGNAL = signal.SIGUSR2
_SIZE = 8
_POLL_S = 0.25

_beats = memoryview(bytearray(_SIZE)).cast("Q")


def beat() -> None:
    """Count a piece of finished work, such as a layer, a decoding step or a tensor."""
    _beats[0] += 1


def beat_while(is_progressing: Callable[[], bool]) -> None:
    """From now on a thread asks several times a second, and beats if the answer is yes."""

    def poll() -> None:
        while True:
            time.sleep(_POLL_S)
            if is_progressing():
                beat()

    threading.Thread(target=poll, daemon=True).start()


def attach() -> bool:
    """Send the beats to this process's file, and return whether it was given one.

    The file is mapped and faulthandler writes the stacks, so both work while Python is stuck.
    """
    global _beats
    if not (name := os.environ.get(FILE_VARIABLE)):
        return False
    with Path(name).open("ab+") as file:
        os.posix_fallocate(file.fileno(), 0, _SIZE)
        _beats = memoryview(mmap.mmap(file.fileno(), _SIZE)).cast("Q")
    # Another process sends the signal once it sees the file, so the handler must come first.
    descriptor = os.open(scratch := f"{name}.{os.getpid()}.new", os.O_WRONLY | os.O_CREAT, 0o600)
    faulthandler.register(STACK_SIGNAL, descriptor)
    Path(scratch).rename(stack_file(Path(name), os.getpid()))
    return True


def stack_file(file: Path, pid: int) -> Path:
    """Where that process writes its threads' stacks when it gets `STACK_SIGNAL`."""
    return file.with_name(f"{file.name}.{pid}.stack")
