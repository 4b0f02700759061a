"""Starting the engine's process under SGLang's interpreter, and calling its `EngineServer`."""

import asyncio
import itertools
import os
import socket
import subprocess
import tempfile
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any

from agentic_rl.devices.host import short_path
from agentic_rl.runtime import heartbeat
from agentic_rl.samplers.sglang.channel import Channel

_PACKAGE = Path(__file__).parents[2]
_EXIT_S = 90  # it waits a minute for its ranks to leave their devices


class EngineClient:
    def __init__(
        self,
        process: subprocess.Popen[bytes],
        channel: Channel,
        scratch: tempfile.TemporaryDirectory[str],
    ) -> None:
        self._process, self._channel, self._scratch = process, channel, scratch
        self._numbers = itertools.count()
        self._answers: dict[int, asyncio.Queue[tuple[str, Any]]] = {}
        self._listening = asyncio.create_task(self._listen())

    @classmethod
    async def launch(cls, python: Path, variables: dict[str, str]) -> "EngineClient":
        # In a run, beside the heartbeat's file, so that it goes even if this process is killed.
        beats = os.environ.get(heartbeat.FILE_VARIABLE)
        scratch = tempfile.TemporaryDirectory(prefix="sglang-", dir=beats and Path(beats).parent)
        # So it runs this very code, and sees nothing else of our environment.
        (code := Path(scratch.name, "code")).mkdir()
        (code / _PACKAGE.name).symlink_to(_PACKAGE)
        variables = variables | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(code), variables.get("PYTHONPATH")])),
            "PYTHONSAFEPATH": "1",
            "PATH": os.pathsep.join([str(python.parent), *os.get_exec_path(variables)]),  # ninja
            "TMPDIR": short_path(scratch.name),  # for its sockets, which take pickles
            # By default its ranks meet at a store that listens on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": Path(scratch.name, "store").as_uri(),
        }
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [python, "-m", f"{__package__}.process", str(theirs.fileno())],
                env=variables,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # a terminal's Ctrl-C is for its owner to act on
            )
        return cls(process, await Channel.over(ours), scratch)

    @property
    def has_ended(self) -> bool:
        return self._listening.done()

    async def call(self, method: str, *args: Any) -> Any:
        [result] = [part async for part in self.stream(method, *args)]
        return result

    async def stream(self, method: str, *args: Any) -> AsyncGenerator[Any]:
        """Yields what the server's method does. Leaving early cancels it there."""
        number, kind = next(self._numbers), "dead" if self.has_ended else "part"
        answers = self._answers[number] = asyncio.Queue()
        self._channel.send(number, method, args)
        try:
            while kind == "part":
                kind, value = await answers.get()
                if kind == "part":
                    yield value
        finally:
            del self._answers[number]
            if kind == "part":
                self._channel.send(number, None, ())
        if kind == "dead":
            raise RuntimeError("SGLang's engine has ended; any message of its own is above")
        if kind == "error":
            raise value

    async def close(self) -> None:
        """The server ends its ranks and itself when its channel closes."""
        if not self.has_ended:
            self._channel.writer.write_eof()  # closing would not do, if a fork holds the socket too
        try:
            await asyncio.to_thread(self._process.wait, _EXIT_S)
        finally:
            self.kill()

    def kill(self) -> None:
        """Its ranks end with it."""
        self._channel.writer.close()
        self._process.kill()
        self._process.wait()
        self._scratch.cleanup()

    async def _listen(self) -> None:
        try:
            while message := await self._channel.receive():
                number, kind, value = message
                if number in self._answers:
                    self._answers[number].put_nowait((kind, value))
        finally:
            for answers in self._answers.values():
                answers.put_nowait(("dead", None))
