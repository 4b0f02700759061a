"""A tool that runs the model's Python under bubblewrap: no network, no host files, hard limits."""

import asyncio
import functools
import json
import os
import secrets
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO

from agentic_rl.runtime.service_calls import noted_outage, waiting
from agentic_rl.runtime.workers import share_of_cores
from agentic_rl.tools.tool import Tool, as_tool

_INSIDE = Path(__file__).with_name("sandbox_inside.py")
_READY = b"\0"  # what it prints before the model's code starts
_START_S = 60.0
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_THREAD_POOLS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_SPARE_USERS = range(2**30, 2**31)
# More at once would each get less of a core, and so run out of time through no fault of their own.
_TURNS = ThreadPoolExecutor(share_of_cores(), thread_name_prefix="sandbox")


class SandboxError(Exception):
    """The sandbox itself did not work. That is no fault of the model's."""


@dataclass(frozen=True)
class SandboxLimits:
    time_s: float = 30.0
    memory_mib: int = 1024  # of each process
    processes: int = 8  # with threads
    files_mib: int = 64
    output_chars: int = 2048


def run_python(code: str, limits: SandboxLimits, *, isolated: bool = True) -> str:
    """Runs the code, and returns what it printed and why it was stopped if it was."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as job:
        user = secrets.choice(_SPARE_USERS) if isolated and _lends_users() else None
        order = asdict(limits) | {"code": code, "user": user, "isolated": isolated}
        job.write(json.dumps(order).encode())
        job.seek(0)
        python = [sys.executable, "-I", "-u", "-X", "utf8", "-c", _INSIDE.read_text("utf-8")]
        with subprocess.Popen(
            [*(_bubblewrap(limits) if isolated else ()), *python],
            stdin=job,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=folder,
            env={"PATH": "/usr/bin:/bin", "HOME": ".", **dict.fromkeys(_THREAD_POOLS, "1")},
            start_new_session=True,
        ) as process:
            try:
                return _outcome(process, limits)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def _outcome(process: subprocess.Popen[bytes], limits: SandboxLimits) -> str:
    assert process.stdout
    if (first := _read(process.stdout, 1, _START_S)) != _READY:
        said = (first + _read(process.stdout, 1000, 1.0)).decode(errors="replace").strip()
        raise SandboxError(f"the sandbox did not start: {said or 'it said nothing'}")
    deadline = time.monotonic() + limits.time_s
    most_bytes = 4 * limits.output_chars + 1  # a character has up to 4
    output = _read(process.stdout, most_bytes, limits.time_s)
    text = output.decode(errors="replace")
    if len(text) > limits.output_chars:
        return f"{text[: limits.output_chars]}\n[cut at {limits.output_chars} characters]"
    try:
        status = process.wait(max(0.0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        return f"{text}\n[stopped after {limits.time_s:g} s]".lstrip()
    return text if status in (0, 1) else f"{text}\n[ended with status {status}]".lstrip()


def _read(pipe: IO[bytes], most: int, time_s: float) -> bytes:
    data, deadline = b"", time.monotonic() + time_s
    while len(data) < most and (left := deadline - time.monotonic()) > 0:
        if not select.select([pipe], [], [], left)[0]:
            break
        if not (more := os.read(pipe.fileno(), most - len(data))):
            break
        data += more
    return data


def _bubblewrap(limits: SandboxLimits) -> list[str]:
    if not (program := shutil.which("bwrap")):
        raise SandboxError("bubblewrap is not installed (`apt install bubblewrap`)")
    words = [program, "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    words += (f"--unshare-{kind}" for kind in ("pid", "net", "ipc", "uts", "cgroup-try"))
    lending = ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    words += lending if _lends_users() else ["--unshare-user"]
    words += ["--proc", "/proc", "--dev", "/dev", "--remount-ro", "/dev"]
    words += ["--perms", "1777", "--size", str(limits.files_mib * 2**20), "--tmpfs", "/tmp"]
    for path in _readable_paths():
        words += ["--perms", "0755", "--dir", str(Path(path).parent), "--ro-bind", path, path]
    return [*words, "--remount-ro", "/", "--chdir", "/tmp"]


def _lends_users() -> bool:
    """Whether each run gets a user of its own, as the kernel does not count root's processes.

    The root of a rootless container has none to lend, but is counted as the user outside is.
    """
    return not os.geteuid() and int(Path("/proc/self/uid_map").read_text().split()[2]) >= 2**31


@functools.cache
def _readable_paths() -> list[str]:
    """The system's programs, and this Python with its packages; not a project around them."""
    prefixes = {sys.prefix, sys.base_prefix, os.path.realpath(sys.base_prefix)} - {"/usr"}
    parts = ("bin", "lib", "lib64", "pyvenv.cfg")
    ours = [str(Path(prefix, part)) for prefix in sorted(prefixes) for part in parts]
    return [path for path in (*_SYSTEM, *ours) if Path(path).exists()]


def python_tool(
    limits: SandboxLimits | None = None, *, name: str = "python", unsafe_no_sandbox: bool = False
) -> Tool:
    """A tool that runs Python in a new process. Without a sandbox it has your files and network."""
    chosen, isolated = limits or SandboxLimits(), not unsafe_no_sandbox
    try:
        run_python("", chosen, isolated=isolated)
    except SandboxError as error:
        raise SandboxError(
            f"{error}. It needs bubblewrap 0.7 or newer, and the right to make namespaces. To let "
            "the model's code run with your own rights, pass unsafe_no_sandbox=True"
        ) from None

    async def python(code: str) -> str:
        """Run Python code in a new process, and get what it prints."""
        work = _TURNS.submit(run_python, code, chosen, isolated=isolated)
        try:
            with waiting():  # the run too: slow code is the model's doing, so it is to be graded
                return (await asyncio.wrap_future(work)).strip() or "[it printed nothing]"
        except (SandboxError, OSError) as error:
            noted_outage(error)
            raise

    return replace(as_tool(python), name=name)
