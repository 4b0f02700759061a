"""How a process inside the sandbox limits itself, before it runs what the model wrote."""

import os
import resource
import sys
from contextlib import suppress
from typing import Any


def limit(job: dict[str, Any]) -> None:
    if user := job["user"]:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    limits = {
        resource.RLIMIT_AS: job["memory_mib"] * 2**20,
        resource.RLIMIT_FSIZE: job["files_mib"] * 2**20,
        resource.RLIMIT_NOFILE: job["open_files"],
        resource.RLIMIT_CORE: 0,
    }
    if job["isolated"]:  # otherwise all the user's processes would count
        require_counted_processes(job["processes"])
        limits[resource.RLIMIT_NPROC] = job["processes"]
    for kind, most in limits.items():
        resource.setrlimit(kind, (most, most))


def require_counted_processes(most: int) -> None:
    """The host's root is exempt from the limit, under whatever number a namespace shows it."""
    resource.setrlimit(resource.RLIMIT_NPROC, (0, most))
    with suppress(BlockingIOError):
        if not os.fork():
            os._exit(0)
        sys.exit("the kernel does not limit this user's processes; run as another user than root")
