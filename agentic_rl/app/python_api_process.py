"""The process that trains."""

import os
import signal
import sys
from argparse import Namespace
from multiprocessing.connection import Connection
from pathlib import Path
from threading import Event, Thread

from agentic_rl.app.jobs import open_job, train_job
from agentic_rl.app.python_api import Run
from agentic_rl.app.signals import INTERRUPTED, interrupting
from agentic_rl.config.load import ConfigText, EmbodiedJobError, Job
from agentic_rl.errors import UserError
from agentic_rl.runtime.redaction import redact_console, redacted_error


def _answer(caller: Connection) -> None:
    redact_console()
    os.set_inheritable(caller.fileno(), False)
    request, is_over = caller.recv(), Event()
    Thread(target=_stop_without, args=(caller, is_over), daemon=True).start()
    outcome: Run | UserError
    try:
        with interrupting():
            outcome = _train(*request)
    except UserError as error:
        outcome = UserError(redacted_error(str(error)))
    except KeyboardInterrupt:
        outcome = UserError(INTERRUPTED)
    is_over.set()
    if not caller.poll():
        caller.send(outcome)


def _train(source: Path | str, overrides: list[str]) -> Run:
    job: Job | EmbodiedJobError
    try:
        job = open_job(source if isinstance(source, Path) else ConfigText(source), overrides)
    except EmbodiedJobError as found:
        job = found
    if isinstance(job, Job):
        train_job(job)
        run_dir = job.config.run.dir
    else:
        from agentic_rl.app.embodied.job import run_command

        run_dir = run_command("train", job, Namespace(overrides=overrides)).run.dir
    from agentic_rl.loop.records import Records

    return Run(run_dir, Records(run_dir).metrics())


def _stop_without(caller: Connection, is_over: Event) -> None:
    caller.poll(None)  # it sends nothing more, so this is its end
    if not is_over.is_set():
        os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    _answer(Connection(int(sys.argv[1])))
