"""What the machine leaves to this process, inside a container too."""

import functools
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """The physical cores that affinity and a container's quota allow."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if len(quota := _cgroup_numbers("cpu.max")) == 2:
        limits.append(max(1, quota[0] // quota[1]))
    return min(limits)


def usable_memory_bytes() -> int:
    return min([int(psutil.virtual_memory().total), *_cgroup_numbers("memory.max")])


def free_memory_bytes() -> int:
    """The memory left to allocate. A container's cached files give way, so they count as free."""
    free = int(psutil.virtual_memory().available)
    for limit in _cgroup_numbers("memory.max"):
        counts = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))
        free = min(free, limit - int(counts["anon"]) - int(counts["shmem"]))
    return free


@functools.cache
def short_path(folder: Path | str) -> str:
    """Another name for the folder, which holds while this process lives.

    A Unix socket's path has at most 107 bytes, and a scheduler's TMPDIR may take most of those.
    """
    return f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_PATH | os.O_DIRECTORY)}"


def _cgroup_numbers(name: str) -> list[int]:
    """The numbers in a cgroup v2 file, where an unset limit is the word "max"."""
    file = _CGROUP / name
    words = file.read_text().split() if file.exists() else []
    return [int(word) for word in words if word.isdigit()]
