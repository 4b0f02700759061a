"""Running a hub's library in a process of its own, and talking to it.

So its pins need not suit ours, its crashes and its blocking stay out of the worker, and its sets
keep one order. The other end is `programs/serving.py`.
"""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from agentic_rl.agents.external import keep_episodes_local
from agentic_rl.errors import UserError
from agentic_rl.hubs.config import HubConfig
from agentic_rl.hubs.programs.serving import MAX_LINE_BYTES, encoded
from agentic_rl.runtime.redaction import is_secret
from agentic_rl.runtime.service_calls import waiting

_STOP_S = 20.0
_BACKLOG = 4096
# It lends this package to the interpreter, without the packages that are installed beside it.
_LAUNCH = """
import sys, types
sys.modules["agentic_rl"] = package = types.ModuleType("agentic_rl")
package.__path__ = [sys.argv[1]]
from agentic_rl.hubs.programs.serving import main
main(*map(int, sys.argv[2:]))
"""
_REMEDIES = {
    "reasoning_gym": "run `pip install 'agentic_rl[reasoning-gym]'`",
    "textarena": "run `pip install 'agentic_rl[textarena]'`",
    "verifiers": "it needs an environment of its own, which `install.sh verifiers` makes",
    "openenv": "make its environment with `install.sh openenv`, give hub.env a server's URL",
}


class HubError(Exception):
    """The environment crashed, hung or was out of reach. That is never a reward."""


def find_python(config: HubConfig) -> Path:
    """Links are not followed, as a virtual environment's interpreter is a link out of it."""
    beside = Path(sys.prefix).parent / f".venv-{config.name}/bin/python"
    return config.python or (beside if beside.exists() else Path(sys.executable))


class Program:
    """The library's process, which listens on a socket that only this user can reach."""

    def __init__(self, config: HubConfig) -> None:
        self.facts: dict[str, Any] = {}  # what it said when it was ready
        self._config, self._lock = config, asyncio.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._files = ExitStack()
        self._address = ""

    async def start(self) -> str:
        """Returns the socket's path. A process that has died is replaced."""
        async with self._lock:
            if not self._process or self._process.poll() is not None:
                self._kill()
                try:
                    with waiting():
                        await self._start()
                except BaseException:
                    self._kill()
                    raise
        return self._address

    async def _start(self) -> None:
        config, python = self._config, find_python(self._config)
        folder = os.open(self._files.enter_context(tempfile.TemporaryDirectory()), os.O_RDONLY)
        self._files.callback(os.close, folder)
        self._address = f"/proc/self/fd/{folder}/socket"  # a socket's path has at most 107 bytes
        self._control, theirs = socket.socketpair()
        self._files.enter_context(self._control)
        with theirs, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self._address)
            listener.listen(_BACKLOG)
            passed = [theirs.fileno(), listener.fileno()]
            try:
                self._process = subprocess.Popen(
                    [python, "-c", _LAUNCH, Path(__file__).parents[1], *map(str, passed)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,  # games print their boards
                    env=_variables(config),
                    pass_fds=passed,
                    start_new_session=True,
                )
            except OSError as error:
                raise UserError(f"hub.python: {python} cannot be run: {error.strerror}") from error
        self.facts = await self._introduce(python)

    async def _introduce(self, python: Path) -> dict[str, Any]:
        config, line, loop = self._config, b"", asyncio.get_running_loop()
        self._control.setblocking(False)
        with suppress(ConnectionError):
            await loop.sock_sendall(self._control, encoded(config.model_dump(mode="json")))
            while not line.endswith(b"\n") and (more := await loop.sock_recv(self._control, 4096)):
                line += more
        if not line:
            raise UserError(f"hub.env: {python} ended before it had loaded {config.env}")
        answer = json.loads(line)
        if answer.get("is_missing"):
            raise UserError(
                f"hub.name: {python} does not have {config.name}; {_REMEDIES[str(config.name)]}, "
                "or set hub.python to an interpreter that has it"
            )
        if "error" in answer:
            raise UserError(f"hub.env: {config.env} cannot be loaded: {answer['error']}")
        return answer["result"]

    async def stop(self) -> None:
        try:
            if self._process:
                self._control.close()  # at which it ends, as it does if this process is killed
                with suppress(subprocess.TimeoutExpired):
                    await asyncio.to_thread(self._process.wait, _STOP_S)
        finally:
            self._kill()

    def _kill(self) -> None:
        if process := self._process:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        self._process = None
        self._files.close()

    @asynccontextmanager
    async def session(self, timeout_s: float | None) -> AsyncIterator["Session"]:
        """A connection, whose end stops whatever the program is doing for it."""
        address = await self.start()
        reader, writer = await asyncio.open_unix_connection(address, limit=MAX_LINE_BYTES)
        session = Session(reader, writer, timeout_s)
        try:
            yield session
        finally:
            session.close()


class Session:
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, timeout_s: float | None
    ) -> None:
        self._reader, self._writer, self._timeout_s = reader, writer, timeout_s
        self._busy: int | None = None  # the process of its own, while that owes an answer

    async def ask(self, method: str, **arguments: Any) -> Any:
        self._writer.write(encoded({"method": method, "arguments": arguments}))
        try:
            answer = await asyncio.wait_for(self._answer(), self._timeout_s)
        except asyncio.TimeoutError:
            raise HubError(
                f"the environment gave no answer within {self._timeout_s:g} s (hub.timeout_s)"
            ) from None
        if "error" in answer:
            raise HubError(answer["error"])
        return answer["result"]

    async def _answer(self) -> dict[str, Any]:
        with suppress(ConnectionError):
            while line := await self._reader.readline():
                answer = json.loads(line)
                self._busy = answer.get("busy")
                if not self._busy:
                    return answer
        self._busy = None
        raise HubError("the environment's process died")

    def close(self) -> None:
        if self._busy and not self._reader.at_eof():
            with suppress(ProcessLookupError):
                os.kill(self._busy, signal.SIGKILL)  # it may never look at its socket again
        self._writer.close()


def _variables(config: HubConfig) -> dict[str, str]:
    """No secret is inherited, as an environment may run what the model wrote."""
    keep_episodes_local()
    if missing := [name for name in config.pass_env if name not in os.environ]:
        raise UserError(f"hub.pass_env: the variable {missing[0]} is not set")
    kept = {k: v for k, v in os.environ.items() if k in config.pass_env or not is_secret(k, v)}
    if config.folder:  # a variable, so that the environment's own tool servers find it too
        folders = filter(None, [str(config.folder), kept.get("PYTHONPATH")])
        kept["PYTHONPATH"] = os.pathsep.join(folders)
    # A process with a pool of threads is not safe to fork.
    return kept | {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
