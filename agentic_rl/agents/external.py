"""Agents that reach the model through a client of their own: programs and blocking functions."""

import asyncio
import json
import os
import posixpath
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from agentic_rl.agents.chat import Chat
from agentic_rl.agents.outcome import InvalidRewardError
from agentic_rl.core.episode import Task
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.runtime.redaction import is_secret
from agentic_rl.tools.workspaces.base import Workspace
from agentic_rl.tools.workspaces.jobs import Job

_MAX_OUTPUT_BYTES, _SHOWN_ERROR_BYTES = 2**24, 2000
_NO_PROXY = ("no_proxy", "NO_PROXY")
_NO_TRACING = {"OPENAI_AGENTS_DISABLE_TRACING": "1"}  # it is on by default


class CommandError(Exception):
    pass


class SecondModelError(Exception):
    """An agent asked for another model, such as a judge, where only the policy can answer."""


async def run_command(
    chat: Chat,
    command: Sequence[str | Path],
    *,
    stdin: str = "",
    cwd: str | Path | None = None,
    env: Mapping[str, str] | None = None,
    check: bool = True,
    workspace: Workspace | None = None,
) -> str:
    """Run a program whose OpenAI or Anthropic client calls this episode's model, for its output.

    There is no shell. The program inherits no variable that holds a secret, as the model could
    have it print them; `env` adds any variable. With `check`, a status other than 0 is an error.
    In a `workspace` it inherits none at all, and reaches only this episode's part of the gateway.
    """
    if isinstance(command, str):
        raise TypeError(f"the command must be a list of words, not the string {command!r:.80}")
    if workspace:
        done = await _run_inside(workspace, chat, command, stdin, cwd, env or {})
    else:
        done = await _run_here(chat, command, stdin, cwd, env or {})
    if done.returncode and check:
        raise CommandError(f"{command[0]} exited with status {done.returncode}:\n{done.stderr}")
    return done.stdout


async def _run_inside(
    workspace: Workspace,
    chat: Chat,
    command: Sequence[str | Path],
    stdin: str,
    cwd: str | Path | None,
    env: Mapping[str, str],
) -> subprocess.CompletedProcess[str]:
    key = chat.api_key  # raises if there is no gateway
    assert chat._serve_on
    async with chat._serve_on(key, await workspace._listener()) as url:
        job = Job(
            "program",
            [os.fspath(word) for word in command],
            None,
            stdin.encode(),
            posixpath.join(workspace.directory, cwd or "."),
            {**_NO_TRACING, **_client_variables(chat, url), **env},
            output_bytes=(0, _MAX_OUTPUT_BYTES),
            error_bytes=(0, _SHOWN_ERROR_BYTES),
        )
        done = await workspace._execute(job)
    assert done.status is not None
    return subprocess.CompletedProcess(command, done.status, done.output.text, done.errors.text)


async def _run_here(
    chat: Chat,
    command: Sequence[str | Path],
    stdin: str,
    cwd: str | Path | None,
    env: Mapping[str, str],
) -> subprocess.CompletedProcess[str]:
    inherited = {k: v for k, v in os.environ.items() if not is_secret(k, v)}
    variables = {**inherited, **_client_variables(chat, chat.base_url), **env}
    # Files, as a pipe stays open for as long as any process that the command left behind.
    with TemporaryFile() as source, TemporaryFile() as output, TemporaryFile() as errors:
        source.write(stdin.encode())
        source.seek(0)
        process = subprocess.Popen(
            command,
            stdin=source,
            stdout=output,
            stderr=errors,
            cwd=cwd,
            env=variables,
            start_new_session=True,
        )
        try:
            status = await asyncio.to_thread(process.wait)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        said = _tail(output, _MAX_OUTPUT_BYTES), _tail(errors, _SHOWN_ERROR_BYTES)
        return subprocess.CompletedProcess(command, status, *said)


@dataclass(frozen=True)
class CommandAgent:
    """A program that reads its task as JSON, and prints its reward as the last line."""

    file: Path

    async def __call__(self, task: Task, chat: Chat, /, **options: Any) -> Any:
        told = {"OPTIONS": options, "STEP": chat.step, "EVALUATING": chat.evaluating}
        env = {f"AGENTIC_RL_{name}": json.dumps(value, default=str) for name, value in told.items()}
        stdin = json.dumps(task, default=str) + "\n"
        output = await run_command(chat, [self.file], stdin=stdin, env=env)
        last = output.strip().rpartition("\n")[2]
        try:
            return json.loads(last)
        except ValueError:
            raise InvalidRewardError(
                f"{self.file} must print its reward as its last line, not {last!r:.80}"
            ) from None


@dataclass(frozen=True)
class BlockingAgent:
    function: Callable[..., Any]

    async def __call__(self, task: Task, chat: Chat, /, **options: Any) -> Any:
        return await asyncio.to_thread(self.function, task, chat, **options)


def never_greedy(asked: SamplingSettings, usual: SamplingSettings) -> SamplingSettings:
    """A client's settings for a reply that is to be trained: if greedy, they sample as `usual`.

    Many clients send temperature 0 by default. A group's episodes would then all be alike.
    """
    if not asked.is_greedy:
        return asked
    names = ("temperature", "top_k", "top_p", "min_p")
    return replace(asked, **{name: getattr(usual, name) for name in names})


def keep_episodes_local() -> None:
    """Set the variables that keep clients from sending an episode to a proxy or a tracing service.

    Clients in this process read them when they are made, and programs inherit them.
    """
    for name, value in _NO_TRACING.items():
        os.environ.setdefault(name, value)
    listed = (host.strip() for name in _NO_PROXY for host in os.getenv(name, "").split(","))
    hosts = dict.fromkeys([*filter(None, listed), "127.0.0.1"])
    # urllib and curl read a star as every host only if it stands alone.
    os.environ.update(dict.fromkeys(_NO_PROXY, "*" if "*" in hosts else ",".join(hosts)))


def _client_variables(chat: Chat, url: str) -> dict[str, str]:
    return {
        **chat._passed_variables,
        **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), url),
        "ANTHROPIC_BASE_URL": url.removesuffix("/v1"),
        **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), chat.api_key),
        "ANTHROPIC_AUTH_TOKEN": chat.api_key,
    }


def _tail(file: IO[bytes], size: int) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - size))
    return file.read().decode(errors="replace")
