"""A workspace on this machine, in the Python tool's sandbox."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TypeVar

from agentic_rl.tools import sandbox
from agentic_rl.tools.sandbox import START_S, TURNS, SandboxError, SandboxLimits
from agentic_rl.tools.workspaces.base import Workspace
from agentic_rl.tools.workspaces.inside import LISTEN, READY, RUN
from agentic_rl.tools.workspaces.jobs import GRACE_S, Job, Outcome

_Answer = TypeVar("_Answer")
_STOP_S = 10.0
_VARIABLES = {
    "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin",
    "HOME": "/tmp",
    "USER": "agent",
    "LANG": "C.UTF-8",
    # Python would miss an edit that keeps a file's size, within the second of the last one.
    "PYTHONDONTWRITEBYTECODE": "1",
    **sandbox.ONE_THREAD,
}


class BubblewrapWorkspace(Workspace):
    """A workspace with no network. Of the host it sees the system, this Python, and `readable`.

    Its files are in memory and its mounts are its own, so nothing outlasts its processes.
    """

    _starter = TURNS

    def __init__(
        self, limits: SandboxLimits | None = None, *, readable: Sequence[str | Path] = ()
    ) -> None:
        super().__init__(limits, "/tmp/workspace")
        if isinstance(readable, str | Path):
            raise TypeError(f"readable must be a list of paths, not {readable!r:.80}")
        self._readable = [os.path.abspath(path) for path in readable]  # noqa: PTH100
        for path in self._readable:
            if not Path(path).exists():
                raise FileNotFoundError(f"the workspace is to read {path}, which does not exist")
            if Path(self.directory).is_relative_to(path):
                raise ValueError(f"readable: {path} would hide the workspace's own directory")
        self._resources = ExitStack()

    def _start(self) -> None:
        user = sandbox.spare_user()
        limits = json.dumps(asdict(self.limits) | {"user": user, "isolated": True})
        self._control, theirs = socket.socketpair()
        self._resources.enter_context(self._control)
        self._control.settimeout(START_S)
        with theirs, _system_files(user) as files:
            options = ["--as-pid-1", *sandbox.writable("/dev/shm", self.limits)]
            options += ["--cap-add", "CAP_KILL"] if user else []
            for path, pipe in files.items():
                options += ["--perms", "0644", "--file", str(pipe), path]
            words = sandbox.bubblewrap(self.limits, user, self._readable, options)
            self._process = subprocess.Popen(
                [*words, sys.executable, *sandbox.PYTHON_FLAGS, "serve", limits],
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[*files.values()],
                cwd="/",
                env=_VARIABLES | {"SOURCE": sandbox.source_of("workspaces/inside.py")},
                start_new_session=True,
            )
        self._resources.callback(self._end, self._process)
        with suppress(TimeoutError):
            if self._control.recv(1) == READY:
                return
        raise SandboxError(f"the sandbox did not start: {self._last_words()}. {sandbox.NEEDS}")

    def _stop(self) -> None:
        self._resources.close()

    def _end(self, process: subprocess.Popen[bytes]) -> None:
        with process:
            self._control.shutdown(socket.SHUT_RDWR)  # even if a fork of this process holds it
            try:
                process.wait(_STOP_S)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)

    async def _run(self, job: Job) -> Outcome:
        # A program mostly waits for the model, so it must not hold a core's turn.
        return await self._call(
            RUN, partial(_exchange, job), TURNS if job.kind == "shell" else None
        )

    async def _listen(self) -> socket.socket:
        return await self._call(LISTEN, _receive_listener, None)

    async def _call(
        self, order: bytes, talk: Callable[[socket.socket], _Answer], threads: Executor | None
    ) -> _Answer:
        """Each call has a connection of its own, so hanging up cancels it and confuses no other."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            try:
                socket.send_fds(self._control, [order], [theirs.fileno()])
                theirs.close()
                return await asyncio.get_running_loop().run_in_executor(threads, talk, ours)
            except OSError as error:
                said = self._last_words()
                raise SandboxError(f"the sandbox has died ({error}): {said}") from error
            finally:
                ours.shutdown(socket.SHUT_RDWR)

    def _last_words(self) -> str:
        assert self._process.stdout
        if self._process.stdout.closed:
            return "its `async with` block has ended"
        os.set_blocking(self._process.stdout.fileno(), False)
        said = self._process.stdout.read() or b""
        return said.decode(errors="replace").strip()[-1000:] or "it said nothing"


def _exchange(job: Job, call: socket.socket) -> Outcome:
    call.settimeout(job.time_s and job.time_s + GRACE_S)
    call.sendall(job.encoded().encode())
    with call.makefile("rb") as answers:
        if not (answer := answers.read()):
            raise ConnectionError("it hung up")
    return Outcome.decoded(answer)


def _receive_listener(call: socket.socket) -> socket.socket:
    call.settimeout(GRACE_S)
    if not (descriptors := socket.recv_fds(call, 1, 1)[1]):
        raise ConnectionError("it hung up")
    os.set_inheritable(descriptors[0], False)
    return socket.socket(fileno=descriptors[0])


@contextmanager
def _system_files(user: int | None) -> Iterator[dict[str, int]]:
    """Pipes that hold the files without which programs cannot find `localhost` or their user."""
    uid, gid = (user, user) if user else (os.getuid(), os.getgid())
    texts = {
        "/etc/hosts": "127.0.0.1 localhost\n",
        "/etc/passwd": f"agent:x:{uid}:{gid}:agent:/tmp:/bin/bash\n",
        "/etc/group": f"agent:x:{gid}:\n",
    }
    with ExitStack() as stack:
        pipes = {}
        for path, text in texts.items():
            pipes[path], writing = os.pipe()
            stack.callback(os.close, pipes[path])
            os.write(writing, text.encode())
            os.close(writing)
        yield pipes
