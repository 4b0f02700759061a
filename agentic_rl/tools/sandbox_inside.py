"""What runs inside the sandbox: it limits itself, then runs the code that its input holds."""

import ast
import json
import os
import resource
import sys
import traceback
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
        resource.RLIMIT_NOFILE: 64,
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


def run(code: str) -> None:
    """As in a notebook, a last expression's value is printed."""
    names, tree = {"__name__": "__main__"}, ast.parse(code, "<code>")
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, "<code>", "exec"), names)
    if last:
        exec(compile(ast.Interactive([last]), "<code>", "single"), names)


def main() -> None:
    job = json.load(sys.stdin)
    limit(job)
    print(end="\0", flush=True)
    try:
        run(job["code"])
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == "<code>"]
        lines = traceback.format_list(frames[-3:]) + traceback.format_exception_only(error)
        sys.exit("".join(lines).strip())


if __name__ == "__main__":
    main()
