"""`agentic_rl.train`: running a job from Python, in a process of its own.

A run needs the main thread, signal handlers, an event loop and a Ray of its own, and it changes
variables, the umask and the garbage collector. In another process it has all that, from any caller.
"""

import json
import os
import signal
import site
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from threading import Thread
from typing import IO, Any, TextIO

from agentic_rl.config import is_override
from agentic_rl.errors import UserError

_IN_A_RUN = "AGENTIC_RL_CALLED"
_LAST_OUTPUT_S = 5.0


@dataclass(frozen=True)
class Run:
    """A finished run."""

    dir: Path
    metrics: list[dict[str, float]] = field(repr=False)
    """The rows of metrics.jsonl."""

    @property
    def export(self) -> Path:
        """The trained model's Hugging Face folder; or a learned library's."""
        return self.dir / "export"


def train(
    config: str | os.PathLike[str] | Mapping[str, Any],
    *overrides: str,
    agent: Callable[..., Any] | None = None,
) -> Run:
    """Train or resume, as `agentic_rl --config-path FILE [key=value ...]` does.

    `config` is a YAML file, or what one would hold. `agent` stands for `agent.path`.
    Raises `UserError` for whatever the command reports as an error.
    """
    if _IN_A_RUN in os.environ:
        raise UserError(
            "the run imported a file that calls agentic_rl.train() again; "
            'put that call under `if __name__ == "__main__":`'
        )
    request = (as_source(config), as_overrides(overrides, agent))
    with _training_process() as (process, channel):
        try:
            channel.send(request)
            outcome = channel.recv()
        except (EOFError, ConnectionError):
            outcome = None
        except KeyboardInterrupt:
            _interrupt(process)
            raise
    if isinstance(outcome, Run):
        return outcome
    raise outcome or RuntimeError(
        f"training ended with status {process.returncode}; see its output"
    )


@contextmanager
def _training_process() -> Iterator[tuple[subprocess.Popen[str], Connection]]:
    ours, theirs = Pipe()
    with ours, theirs:
        process = subprocess.Popen(
            [sys.executable, "-um", f"{__name__}_process", str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            env=os.environ | {_IN_A_RUN: "1", "PYTHONPATH": _search_path()},
            stdin=subprocess.DEVNULL,
            # A notebook replaces these streams, and shows only what passes through them.
            stdout=None if sys.stdout is sys.__stdout__ else subprocess.PIPE,
            stderr=None if sys.stderr is sys.__stderr__ else subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,  # or it would get Ctrl-C from the terminal and from us
        )
        theirs.close()
        pipes = ((process.stdout, sys.stdout), (process.stderr, sys.stderr))
        relays = [Thread(target=_relay, args=pair, daemon=True) for pair in pipes if pair[0]]
        for relay in relays:
            relay.start()
        try:
            yield process, ours
        finally:
            ours.close()  # which stops a run that is still going
            process.wait()
            for relay in relays:
                relay.join(_LAST_OUTPUT_S)


def _search_path() -> str:
    """The caller's own folders, so that the run can import what the caller can."""
    installed = [Path(prefix, sys.platlibdir) for prefix in (sys.prefix, sys.base_prefix)]
    installed += map(Path, [*site.getsitepackages(), site.getusersitepackages()])
    folders = (Path(entry).absolute() for entry in sys.path)
    return os.pathsep.join(str(f) for f in folders if not any(map(f.is_relative_to, installed)))


def _relay(pipe: IO[str], stream: TextIO) -> None:
    with pipe:
        for line in pipe:
            print(line, end="", file=stream, flush=True)


def _interrupt(process: subprocess.Popen[str]) -> None:
    """As with the command, the first Ctrl-C saves and stops, and the second stops at once."""
    while process.poll() is None:
        try:
            process.send_signal(signal.SIGINT)
            process.wait()
        except KeyboardInterrupt:
            continue


def as_source(config: object) -> Path | str:
    """A file, or the text of one."""
    if isinstance(config, str | os.PathLike):
        return Path(config)
    if not isinstance(config, Mapping):
        raise UserError(f"config should be a path or a mapping, not {config!r}")
    return json.dumps(config, ensure_ascii=False, default=_plain)


def as_overrides(overrides: Sequence[object], agent: Callable[..., Any] | None) -> list[str]:
    for word in overrides:
        if not isinstance(word, str) or not is_override(word):
            raise UserError(f'an override is one string, such as "trainer.lr=1e-5", not {word!r}')
    return [*map(str, overrides), *([] if agent is None else [f"agent.path={_path_of(agent)}"])]


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence):
        return list(value)
    if callable(value):
        raise UserError(f"config: name {value!r} as file.py:name; an agent can also be `agent=`")
    if hasattr(value, "tolist"):  # numpy's numbers
        return value.tolist()
    raise UserError(f"config: {value!r} is not a value that YAML can hold")


def _path_of(agent: Callable[..., Any]) -> str:
    """Every worker imports the agent for itself."""
    name, module = getattr(agent, "__name__", ""), sys.modules.get(getattr(agent, "__module__", ""))
    if not module or getattr(module, name, None) is not agent:
        raise UserError(f"agent: {agent!r} is not a function or class at the top level of a file")
    if not Path(file := getattr(module, "__file__", None) or "").is_file():
        raise UserError(
            f"agent: {name} is in no file, so the run's workers cannot import it; "
            "put it in one (in a notebook, with %%writefile agent.py) and import it from there"
        )
    if module.__spec__ and module.__spec__.parent:  # it may have relative imports
        return f"{module.__spec__.name}:{name}"
    return f"{file}:{name}"
