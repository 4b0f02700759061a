"""What runs inside a workspace: it starts each job, and keeps the two ends of what that prints.

Under bubblewrap it is process 1, which no signal from inside can reach. So the model cannot turn a
bad episode into a failure with `kill -9 -1` or `pkill python`. In a container it runs one job.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from base64 import b64decode, b64encode
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from agentic_rl.tools.sandbox_inside import limit

RUN, LISTEN, READY = b"r", b"l", b"\0"
NO_FOLDER = "could not enter the folder"
_PIPE_BYTES = 2**20  # the most that one can hold
_LOOK_S = 0.25
_PR_SET_DUMPABLE = 4


def _pipe() -> tuple[int, int]:
    reading, writing = os.pipe()
    os.fchmod(reading, 0o666)  # or another user could not open it as /dev/stderr
    return reading, writing


class _Capture:
    """The first and the last bytes that have come through a pipe."""

    def __init__(self, first: int, last: int) -> None:
        self._first, self._last = first, last
        self._head, self._tail, self._size = bytearray(), bytearray(), 0

    def add(self, data: bytes) -> None:
        room = self._first - len(self._head)
        self._size += len(data)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[: max(0, len(self._tail) - self._last)]

    def encoded(self) -> tuple[str, bool]:
        kept = self._head + self._tail
        return b64encode(kept).decode(), len(kept) < self._size


class _Runner:
    """Runs jobs, one at a time."""

    def __init__(self) -> None:
        # A pipe outlasts its job, or a background process would die of its next write.
        self._pipes: dict[int, _Capture] = {}
        self._child_ended, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(writing, warn_on_full_buffer=False)

    def run(self, job: dict[str, Any], is_wanted: Callable[[], bool]) -> dict[str, Any]:
        captures = _Capture(*job["output_bytes"]), _Capture(*job["error_bytes"])
        (source, feed), *sinks = _pipe(), _pipe(), _pipe()
        self._pipes |= {sink[0]: capture for sink, capture in zip(sinks, captures, strict=True)}
        answer: dict[str, Any] = {"status": None, "start_error": "", "ended_background": False}
        try:
            process = self._start(job, source, *(sink[1] for sink in sinks))
        except (OSError, ValueError) as error:
            os.close(feed)
            answer["start_error"] = str(error)
        else:
            answer["status"] = self._wait(process, feed, job, is_wanted)
            if answer["status"] is None or job["kind"] == "program":
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        self._read(0)
        self._pipes = dict.fromkeys(self._pipes, _Capture(0, 0))
        return answer | {"output": captures[0].encoded(), "errors": captures[1].encoded()}

    def drain(self) -> None:
        while self._pipes:
            self._read(_LOOK_S)

    def _start(self, job: dict[str, Any], *streams: int, **options: Any) -> subprocess.Popen[bytes]:
        try:
            return subprocess.Popen(
                job["words"],
                stdin=streams[0],
                stdout=streams[1],
                stderr=streams[2],
                cwd=job["cwd"],
                env=os.environ | job["env"],
                start_new_session=True,
                **options,
            )
        finally:
            for stream in streams:
                os.close(stream)

    def _wait(
        self,
        process: subprocess.Popen[bytes],
        feed: int,
        job: dict[str, Any],
        is_wanted: Callable[[], bool],
    ) -> int | None:
        deadline = time.monotonic() + (job["time_s"] or float("inf"))
        unsent = memoryview(b64decode(job["stdin"]))
        os.set_blocking(feed, False)
        with open(feed, "wb", buffering=0) as stdin:
            while process.returncode is None:
                if (left := deadline - time.monotonic()) <= 0 or not is_wanted():
                    return None
                try:
                    unsent = unsent[(stdin.write(unsent) or 0) :] if unsent else unsent
                except BrokenPipeError:
                    unsent = unsent[:0]
                if not unsent:
                    stdin.close()
                self._read(min(left, _LOOK_S), feed if unsent else None)
                _reap(process)
        return process.returncode

    def _read(self, wait_s: float, feed: int | None = None) -> None:
        """Take what the pipes hold, once one has some, a child has ended or `feed` has room."""
        poll = select.poll()
        for pipe in (*self._pipes, self._child_ended):
            poll.register(pipe, select.POLLIN)
        if feed is not None:
            poll.register(feed, select.POLLOUT)
        for pipe in {pipe for pipe, _ in poll.poll(wait_s * 1000)} - {feed}:
            if not (data := os.read(pipe, _PIPE_BYTES)):
                del self._pipes[pipe]
                os.close(pipe)
            elif pipe in self._pipes:
                self._pipes[pipe].add(data)


def _reap(process: subprocess.Popen[bytes]) -> None:
    """Collect orphans too, which count towards the limit until then."""
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == process.pid:
                code = os.waitstatus_to_exitcode(ended[1])
                process.returncode = code if code >= 0 else 128 - code  # as a shell gives it


class _Supervisor(_Runner):
    """Runs jobs within the limits. Between them all processes stand still, and use no core."""

    def __init__(self, limits: dict[str, Any]) -> None:
        super().__init__()
        self._limits = limits

    def run(self, job: dict[str, Any], is_wanted: Callable[[], bool]) -> dict[str, Any]:
        answer = super().run(job, is_wanted)
        _signal_everyone(signal.SIGSTOP)
        threads = sum(1 for _ in Path("/proc").glob("[0-9]*/task/*")) - 1
        # Half are kept free, so that the next job can start.
        is_crowded = threads > self._limits["processes"] // 2
        if is_crowded or (answer["status"] is None and not answer["start_error"]):
            _signal_everyone(signal.SIGKILL)
            with suppress(ChildProcessError):
                while True:
                    os.wait()
        return answer | {"ended_background": is_crowded and answer["status"] is not None}

    def _start(self, job: dict[str, Any], *streams: int, **options: Any) -> subprocess.Popen[bytes]:
        def enter() -> None:
            limit(self._limits)
            os.chdir(job["cwd"])  # as its own user, to whom the folder may be private

        try:
            process = super()._start(job | {"cwd": "/"}, *streams, preexec_fn=enter)
        except subprocess.SubprocessError:
            raise OSError(f"{NO_FOLDER} {job['cwd']}") from None
        if job["kind"] != "files":
            _signal_everyone(signal.SIGCONT)
        return process


def _signal_everyone(number: int) -> None:
    if os.getpid() != 1:
        sys.exit("the supervisor is not in a process namespace of its own")
    with suppress(ProcessLookupError):
        os.kill(-1, number)


def serve(limits: dict[str, Any]) -> None:
    """Answer the owner until it hangs up. The kernel then ends every other process."""
    import ctypes  # a container's Python may lack it

    owner = socket.socket(fileno=0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # process 1 gets only the signals that it handles
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)  # closes its memory and its descriptors
    if not os.fork():
        limit(limits)  # here it can still say what is wrong
        os._exit(0)
    if os.wait()[1]:
        sys.exit(1)
    supervisor = _Supervisor(limits)
    owner.sendall(READY)
    while (order := socket.recv_fds(owner, 1, 1))[0]:
        with socket.socket(fileno=order[1][0]) as call, suppress(ConnectionError):  # if cancelled
            if order[0] == LISTEN:
                with socket.create_server(("127.0.0.1", 0)) as listener:
                    socket.send_fds(call, [READY], [listener.fileno()])
            else:
                _answer(supervisor, call, owner)


def _answer(supervisor: _Supervisor, call: socket.socket, owner: socket.socket) -> None:
    with call.makefile("rb") as lines:
        line = lines.readline()
    if line.endswith(b"\n"):
        answer = supervisor.run(json.loads(line), lambda: not _is_readable(call, owner))
        call.sendall(json.dumps(answer).encode())


def _is_readable(*sockets: socket.socket) -> bool:
    return bool(select.select(sockets, [], [], 0)[0])


def run_file(file: Path) -> None:
    """Run the job in a file for as long as that exists, and leave the answer beside it."""
    runner = _Runner()
    answer = runner.run(json.loads(file.read_bytes()), file.exists)
    if file.exists():
        file.with_suffix(".part").write_text(json.dumps(answer))
        file.with_suffix(".part").rename(file.with_suffix(".answer"))
    runner.drain()


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(json.loads(sys.argv[2]))
    else:
        run_file(Path(sys.argv[2]))
