"""A tracker's library in a process of its own, where it cannot harm the run.

These libraries wrap the console, set signal handlers, prompt for a login, and retry for minutes.
Each call and each answer is a line of JSON.
"""

import json
import os
import signal
import subprocess
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from agentic_rl.report.trackers.libraries import LIBRARIES, Opening


class TrackerError(Exception):
    pass


class TrackerProcess:
    def __init__(self, name: str, log: Path) -> None:
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, name],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                start_new_session=True,  # so it has no terminal to prompt on, and gets no Ctrl-C
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, **arguments: Any) -> str:
        """Returns the id of the tracker's run."""
        calls, answers = self._process.stdin, self._process.stdout
        assert calls
        assert answers
        with suppress(BrokenPipeError):  # the missing answer says so
            calls.write(json.dumps([method, arguments], default=str).encode() + b"\n")
            calls.flush()
        if not (line := answers.readline()):
            raise TrackerError(f"its process ended with status {self._process.wait()}")
        if error := (answer := json.loads(line)).get("error"):
            raise TrackerError(error)
        return answer["run_id"]

    def kill(self) -> None:
        if self.is_alive:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def close(self) -> None:
        """Kills it and closes its pipes. Only the calling thread may: a pipe in use can't close."""
        self.kill()
        with suppress(BrokenPipeError):  # for a call that it never read
            self._process.__exit__(None, None, None)


def _serve(name: str) -> None:
    calls, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a prompt fails at once
    os.dup2(2, 1)
    for method, arguments in map(json.loads, calls):
        try:
            if method == "open":
                library = LIBRARIES[name](Opening(Path(arguments.pop("folder")), **arguments))
            else:
                getattr(library, method)(**arguments)
            answer = {"run_id": library.run_id}
        except Exception as error:
            traceback.print_exc()
            answer = {"error": f"{type(error).__name__}: {' '.join(str(error).split())}"}
        sys.stdout.flush()
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
