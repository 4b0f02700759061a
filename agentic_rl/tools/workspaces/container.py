"""A workspace in a container that SWE-ReX starts: with Docker, Podman, Modal, Fargate or Daytona.

SWE-ReX only carries our jobs. Its own shell sessions keep all output in memory, fail if a prompt is
0.1 s late, and end with `exit`. Its requests end after 5 minutes, so a job is started and polled.
"""

import asyncio
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from agentic_rl.runtime.log import logger
from agentic_rl.tools.sandbox import PYTHON_FLAGS, SandboxError, SandboxLimits, source_of
from agentic_rl.tools.workspaces.base import Workspace
from agentic_rl.tools.workspaces.jobs import GRACE_S, Job, Outcome

# In these, $0 is the job's files without their suffix. The one Python that every image has is the
# server's, which is the shell's parent.
_START = """
python=$(readlink /proc/$PPID/exe) source=$1; shift
{ SOURCE=$source "$python" "$@" run "$0.job" 2>"$0.log" || mv "$0.log" "$0.answer"; } \
  </dev/null >/dev/null 2>&1 &
"""
# The server answers nothing else meanwhile, so this ends after 50 ticks of the given seconds.
_POLL = """
for tick in $(seq 50); do
  if [ -e "$0.answer" ]; then cat "$0.answer"; echo; rm -f "$0".*; exit; fi
  [ -e "$0.job" ] || { echo "its job's file was removed"; exit; }
  sleep %g
done
"""
_CANCEL = 'rm -f "$0".*'


class ContainerWorkspace(Workspace):
    """A workspace in one of SWE-ReX's deployments, which it starts and stops.

    Of the limits, only `time_s` and `output_chars` hold. The others are the container service's.
    """

    def __init__(
        self, deployment: Any, limits: SandboxLimits | None = None, *, directory: str = "/workspace"
    ) -> None:
        try:
            from swerex.deployment.abstract import AbstractDeployment
        except ImportError as error:
            raise ImportError("containers need `pip install 'swe-rex>=1.4,<1.5'`") from error
        if not isinstance(deployment, AbstractDeployment):
            raise TypeError(
                "a container workspace needs one of SWE-ReX's deployments, such as "
                f"DockerDeployment(image=...), not {deployment!r:.80}"
            )
        super().__init__(limits, directory)
        self._deployment, self._needs_stop = deployment, False

    def _start(self) -> None:
        from swerex.runtime.remote import RemoteRuntime

        self._needs_stop = True
        with _as_sandbox_error("did not start"):
            asyncio.run(self._deployment.start())  # in its own loop, as Docker's blocks
            self._runtime = self._deployment.runtime
        if not isinstance(self._runtime, RemoteRuntime):
            raise SandboxError(f"{type(self._deployment).__name__} starts no container")
        # Its own imports and calls whatever the server names, and the model can replace the server.
        self._runtime._handle_transfer_exception = _raise_as_text

    def _stop(self) -> None:
        if not self._needs_stop:
            return
        if hasattr(self, "_runtime"):
            # It only ends sessions, of which we have none. With a dead server it would raise, and
            # the deployment would then leave its container running.
            self._runtime.close = _nothing
        try:
            asyncio.run(self._deployment.stop())
        except Exception as error:  # the episode's work is done, and its reward stands
            logger.warning(f"a container may be left running, as it did not stop: {error!r}")
        else:
            self._deployment.stop = _nothing  # its `__del__` would call it again, and fail

    async def _run(self, job: Job) -> Outcome:
        name = f"/tmp/.job-{secrets.token_hex(8)}"
        try:
            with _as_sandbox_error("did not answer"):
                time_s = job.time_s and job.time_s + GRACE_S
                answer = await asyncio.wait_for(self._answer(job, name), time_s)
        except asyncio.CancelledError:
            with _as_sandbox_error("did not answer"):
                await asyncio.wait_for(self._script(_CANCEL, name), GRACE_S)
            raise
        return Outcome.decoded(answer)

    async def _answer(self, job: Job, name: str) -> str:
        from swerex.runtime.abstract import WriteFileRequest

        await self._runtime.write_file(WriteFileRequest(path=f"{name}.job", content=job.encoded()))
        source = source_of("workspaces/inside.py")
        start = _START + _POLL % 0.02
        answer = await self._script(start, name, source, *PYTHON_FLAGS)
        while not answer:  # seldom, as the Docker deployment logs requests to a pipe that fills
            answer = await self._script(_POLL % 0.2, name)
        return answer

    async def _script(self, script: str, *words: str) -> str:
        from swerex.runtime.abstract import Command

        done = await self._runtime.execute(
            Command(command=["sh", "-c", script, *words], check=True)
        )
        return done.stdout

    async def _listen(self) -> socket.socket:
        raise TypeError(
            "run_command needs a BubblewrapWorkspace, as a container cannot reach the gateway. "
            "Give the model this workspace's tools instead"
        )


@contextmanager
def _as_sandbox_error(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each service has errors of its own
        raise SandboxError(f"the container {what}: {type(error).__name__}: {error}") from error


def _raise_as_text(transfer: Any) -> NoReturn:
    raise RuntimeError(f"its server raised {transfer.class_path:.80}: {transfer.message[-500:]}")


async def _nothing() -> None:
    pass
