"""The sandbox of the Python tool and of workspaces: no network, no host files, hard limits."""

import functools
import math
import os
import secrets
import shutil
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

from agentic_rl.runtime.workers import share_of_cores

START_S = 60.0
NEEDS = "It needs bubblewrap 0.7 or newer, and the right to make namespaces"
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# More at once would each get less of a core, and so run out of time through no fault of their own.
# Its threads never end, which matters: a sandbox dies with the thread that started it.
TURNS = ThreadPoolExecutor(share_of_cores(), thread_name_prefix="sandbox")
# The source goes in a variable, as `ps` would show the model a command line.
PYTHON_FLAGS = ("-I", "-u", "-X", "utf8", "-c", "import os; exec(os.environ.pop('SOURCE'))")

_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_SPARE_USERS = range(2**30, 2**31)


class SandboxError(Exception):
    """The sandbox itself did not work. That is no fault of the model's."""


@dataclass(frozen=True)
class SandboxLimits:
    time_s: float = 30.0
    memory_mib: int = 1024  # of each process
    processes: int = 8  # with threads
    files_mib: int = 64
    output_chars: int = 2048
    open_files: int = 64  # of each process

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            kinds, what = ((int, float), "number") if name == "time_s" else (int, "integer")
            if not isinstance(value, kinds) or not 0 < value < math.inf:
                raise ValueError(f"SandboxLimits: {name} must be a positive {what}, not {value!r}")


@functools.cache
def source_of(file: str) -> str:
    """The source of a program of this package, for a Python that cannot import the package."""
    folder = Path(__file__).parent
    shared, own = ((folder / name).read_text("utf-8") for name in ("sandbox_inside.py", file))
    return (
        "import sys\n"
        f"shared = sys.modules['{__package__}.sandbox_inside'] = type(sys)('sandbox_inside')\n"
        f"exec({shared!r}, vars(shared))\n"
        f"exec({own!r})"
    )


def spare_user() -> int | None:
    """A user for one sandbox alone, as the kernel does not count root's processes.

    The root of a rootless container has none to lend, but is counted as the user outside is.
    """
    if os.geteuid() or int(Path("/proc/self/uid_map").read_text().split()[2]) < 2**31:
        return None
    return secrets.choice(_SPARE_USERS)


def bubblewrap(
    limits: SandboxLimits,
    user: int | None,
    readable: Sequence[str] = (),
    options: Sequence[str] = (),
) -> list[str]:
    """The words to put before a command, which must then call `sandbox_inside.limit`."""
    if not (program := shutil.which("bwrap")):
        raise SandboxError("bubblewrap is not installed (`apt install bubblewrap`)")
    words = [program, "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    words += (f"--unshare-{kind}" for kind in ("pid", "net", "ipc", "uts", "cgroup-try"))
    words += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"] if user else ["--unshare-user"]
    words += ["--proc", "/proc", "--dev", "/dev", "--remount-ro", "/dev", *writable("/tmp", limits)]
    for path in (*_readable_paths(), *readable):
        words += ["--perms", "0755", "--dir", str(Path(path).parent), "--ro-bind", path, path]
    return [*words, *options, "--remount-ro", "/", "--chdir", "/tmp"]


def writable(path: str, limits: SandboxLimits) -> list[str]:
    """The options for a folder that is held in memory, and so goes when the sandbox does."""
    return ["--perms", "1777", "--size", str(limits.files_mib * 2**20), "--tmpfs", path]


@functools.cache
def _readable_paths() -> list[str]:
    """The system's programs, and this Python with its packages; not a project around them."""
    prefixes = {sys.prefix, sys.base_prefix, os.path.realpath(sys.base_prefix)} - {"/usr"}
    parts = ("bin", "lib", "lib64", "pyvenv.cfg")
    ours = [str(Path(prefix, part)) for prefix in sorted(prefixes) for part in parts]
    return [path for path in (*_SYSTEM, *ours) if Path(path).exists()]
