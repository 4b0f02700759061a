"""`Workspace`: a shell and files across many calls, wherever its jobs run."""

import asyncio
import io
import math
import posixpath
import socket
import tarfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path, PurePath

from typing_extensions import Self

from agentic_rl.runtime.service_calls import noted_outage, waiting
from agentic_rl.tools.sandbox import SandboxError, SandboxLimits
from agentic_rl.tools.tool import Tool, ToolError
from agentic_rl.tools.workspaces.inside import NO_FOLDER
from agentic_rl.tools.workspaces.jobs import MOST_BYTES, Job, Outcome
from agentic_rl.tools.workspaces.shell import Shell, ShellResult
from agentic_rl.tools.workspaces.tools import workspace_tools

Files = Mapping[str, str | bytes]

_FILES_S = 300.0  # only a broken workspace needs this long to copy files
_DID_NOT_RUN = (126, 127, 137)  # a program is missing, or the host has killed it
# A pipe or a device could block for ever.
_ONLY_A_FILE = '[ -f "$1" ] || [ ! -e "$1" ] || { echo "$1 is not a regular file" >&2; exit 1; }; '
_READ = _ONLY_A_FILE + f'exec head -c {MOST_BYTES + 1} -- "$1"'
_WRITE = _ONLY_A_FILE + 'mkdir -p -- "${1%/*}/" && exec cat >"$1"'
_UNPACK = 'mkdir -p -- "$1" && exec tar -x --no-same-owner -f - -C "$1"'
# The pipe ends it at the limit, as a sparse file can be of any size.
_PACK = f'set -o pipefail; tar -c --hard-dereference -f - -C "$1" . | head -c {MOST_BYTES + 1}'


class Workspace(ABC):
    """A shell and files for the length of an `async with` block. Calls run one at a time.

    What the model can cause, such as a missing file or a full disk, is a `ToolError`. A workspace
    that breaks raises `SandboxError`, which fails the episode even if the agent catches it.
    """

    _starter: Executor | None = None  # where `_start` runs, if not in any thread

    def __init__(self, limits: SandboxLimits | None, directory: str) -> None:
        if not isinstance(limits, SandboxLimits | None):
            raise TypeError(f"a workspace's limits must be SandboxLimits, not {limits!r:.80}")
        if not posixpath.isabs(directory):
            raise ValueError(f"a workspace's directory must be a full path, not {directory!r}")
        self.limits = limits or SandboxLimits()
        self.directory = directory  # where the shell starts, and where relative paths do
        self._shell = Shell(directory, self.limits)
        self._one_call = asyncio.Lock()
        self._life = threading.Lock()  # an episode may be cancelled while its workspace starts
        self._is_entered = self._is_closed = False

    @abstractmethod
    def _start(self) -> None:
        """Blocks until jobs can run."""

    @abstractmethod
    def _stop(self) -> None:
        """Blocks until all is gone. `_start` may have failed half way."""

    @abstractmethod
    async def _run(self, job: Job) -> Outcome:
        """Runs the job, and stops it if this is cancelled."""

    @abstractmethod
    async def _listen(self) -> socket.socket:
        """A socket that listens on the workspace's own loopback."""

    async def __aenter__(self) -> Self:
        if self._is_entered:
            raise RuntimeError("a workspace can be opened only once; make one for each episode")
        self._is_entered = True
        try:
            with waiting(), _noting_outages():
                await asyncio.get_running_loop().run_in_executor(self._starter, self._open)
                job = Job("files", ["bash", "-c", 'mkdir -p -- "$0"', self.directory], _FILES_S)
                if (made := await self._run(job)).status != 0:
                    said = made.start_error or made.errors.text.strip()
                    raise SandboxError(f"the workspace could not make its directory: {said}")
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._is_closed = True
        with waiting():
            await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, self._close))

    def _open(self) -> None:
        with self._life:
            if not self._is_closed:
                self._start()

    def _close(self) -> None:
        with self._life:
            self._stop()

    @cached_property
    def tools(self) -> list[Tool]:
        """`bash`, `read_file`, `write_file` and `edit_file`, for `use_tools`."""
        return workspace_tools(self)

    async def run(self, command: str, *, time_s: float | None = None) -> ShellResult:
        """Run a command in bash, with the directory and the variables that the last one left."""
        if not isinstance(command, str):
            raise TypeError(f"a shell's command must be a string, not {command!r:.80}")
        if time_s is not None and not 0 < time_s < math.inf:
            raise ValueError(f"time_s must be a positive number, not {time_s!r}")
        async with self._one_call:
            job = self._shell.job(command, time_s or self.limits.time_s)
            return self._shell.result(job, await self._checked(job))

    async def read(self, path: str | PurePath) -> bytes:
        return await self._on_files(_READ, path)

    async def write(self, path: str | PurePath, content: str | bytes) -> None:
        """Write a file, and make the folders that it needs."""
        await self._on_files(_WRITE, path, _as_bytes(content))

    async def upload(self, files: Files | str | Path, to: str | PurePath = ".") -> None:
        """Copy in the contents of a folder of the host's, or files given by path and content."""
        await self._on_files(_UNPACK, to, await asyncio.to_thread(_packed, files))

    async def download(self, folder: str | PurePath = ".") -> dict[str, bytes]:
        """The regular files under a folder, by their paths in it. Links are left out."""
        return await asyncio.to_thread(_unpacked, await self._on_files(_PACK, folder))

    async def _on_files(self, script: str, path: str | PurePath, stdin: bytes = b"") -> bytes:
        whole = posixpath.join(self.directory, path)
        if "\0" in whole or len(whole) > 4096 or _as_bytes(whole).decode() != whole:
            raise ToolError(f"{path!r:.80} cannot be a file's name")
        job = Job("files", ["bash", "-c", script, "bash", whole], _FILES_S, stdin)
        outcome = await self._execute(job)
        if outcome.status is None:
            raise noted_outage(SandboxError(f"the workspace took over {_FILES_S:g} s for {path}"))
        if outcome.status in _DID_NOT_RUN:
            said = outcome.errors.text.strip() or "it was killed"
            raise noted_outage(SandboxError(f"the workspace could not copy {path}: {said}"))
        if outcome.output.is_cut:
            raise ToolError(f"{path} is larger than {MOST_BYTES // 2**20} MiB")
        if outcome.status:
            too_large = f"{path} was not copied, and may be larger than a file may be"
            raise ToolError(outcome.errors.text.strip() or too_large)
        return outcome.output.kept

    async def _execute(self, job: Job) -> Outcome:
        async with self._one_call:
            return await self._checked(job)

    async def _checked(self, job: Job) -> Outcome:
        self._require_open()
        # A program has no time limit but the episode's, so its time must count.
        with waiting() if job.time_s else nullcontext(), _noting_outages():
            outcome = await self._run(job)
            if outcome.start_error.startswith(NO_FOLDER):  # the model may have removed it
                raise ToolError(f"{job.words[0]} {outcome.start_error}")
            if outcome.start_error:
                raise SandboxError(
                    f"{job.words[0]} did not start in the workspace: {outcome.start_error}"
                )
        return outcome

    async def _listener(self) -> socket.socket:
        async with self._one_call:
            self._require_open()
            with _noting_outages():
                return await self._listen()

    def _require_open(self) -> None:
        if self._is_closed or not self._is_entered:
            raise RuntimeError("a workspace can be used only inside its `async with` block")


@contextmanager
def _noting_outages() -> Iterator[None]:
    try:
        yield
    except (SandboxError, OSError) as error:
        noted_outage(error)
        raise


def _as_bytes(content: str | bytes) -> bytes:
    if not isinstance(content, str | bytes):
        raise TypeError(f"a file's content must be text or bytes, not {content!r:.80}")
    return content.encode(errors="replace") if isinstance(content, str) else content


def _packed(files: Files | str | Path) -> bytes:
    with io.BytesIO() as packed:
        with tarfile.open(fileobj=packed, mode="w") as archive:
            if isinstance(files, Mapping):
                for path, content in files.items():
                    entry, data = tarfile.TarInfo(str(path)), _as_bytes(content)
                    if entry.name.startswith("/") or ".." in entry.name.split("/"):
                        raise ValueError(f"upload needs paths inside its folder, not {path!r}")
                    entry.size, entry.mtime = len(data), int(time.time())
                    archive.addfile(entry, io.BytesIO(data))
            else:
                for child in sorted(Path(files).iterdir()):
                    archive.add(child, child.name)
        return packed.getvalue()


def _unpacked(packed: bytes) -> dict[str, bytes]:
    """Nothing is extracted to disk. A path that leads outside is dropped, for a caller who does."""
    with tarfile.open(fileobj=io.BytesIO(packed), mode="r:") as archive:
        named = ((posixpath.normpath(entry.name), entry) for entry in archive)
        return {
            name: packed[entry.offset_data : entry.offset_data + entry.size]
            for name, entry in named
            if entry.isfile() and not name.startswith(("/", "../"))
        }
