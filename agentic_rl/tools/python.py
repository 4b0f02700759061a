"""A tool that runs the model's Python in the sandbox, in a new process for each call."""

import asyncio
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, replace
from typing import IO

from agentic_rl.runtime.service_calls import noted_outage, waiting
from agentic_rl.tools.sandbox import (
    NEEDS,
    ONE_THREAD,
    PYTHON_FLAGS,
    START_S,
    TURNS,
    SandboxError,
    SandboxLimits,
    bubblewrap,
    source_of,
    spare_user,
)
from agentic_rl.tools.tool import Tool, as_tool

_READY = b"\0"  # what it prints before the model's code starts


def run_python(code: str, limits: SandboxLimits, *, isolated: bool = True) -> str:
    """Runs the code, and returns what it printed and why it was stopped if it was."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as job:
        user = spare_user() if isolated else None
        order = asdict(limits) | {"code": code, "user": user, "isolated": isolated}
        job.write(json.dumps(order).encode())
        job.seek(0)
        source = source_of("python_inside.py")
        with subprocess.Popen(
            [*(bubblewrap(limits, user) if isolated else ()), sys.executable, *PYTHON_FLAGS],
            stdin=job,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=folder,
            env={"PATH": "/usr/bin:/bin", "HOME": ".", "SOURCE": source, **ONE_THREAD},
            start_new_session=True,
        ) as process:
            try:
                return _outcome(process, limits)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def _outcome(process: subprocess.Popen[bytes], limits: SandboxLimits) -> str:
    assert process.stdout
    if (first := _read(process.stdout, 1, START_S)) != _READY:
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


def python_tool(
    limits: SandboxLimits | None = None, *, name: str = "python", unsafe_no_sandbox: bool = False
) -> Tool:
    """A tool that runs Python in a new process. Without a sandbox it has your files and network."""
    chosen, isolated = limits or SandboxLimits(), not unsafe_no_sandbox
    try:
        run_python("", chosen, isolated=isolated)
    except SandboxError as error:
        raise SandboxError(
            f"{error}. {NEEDS}. To let "
            "the model's code run with your own rights, pass unsafe_no_sandbox=True"
        ) from None

    async def python(code: str) -> str:
        """Run Python code in a new process, and get what it prints."""
        work = TURNS.submit(run_python, code, chosen, isolated=isolated)
        try:
            with waiting():  # the run too: slow code is the model's doing, so it is to be graded
                return (await asyncio.wrap_future(work)).strip() or "[it printed nothing]"
        except (SandboxError, OSError) as error:
            noted_outage(error)
            raise

    return replace(as_tool(python), name=name)
