"""Running a plain `compute_score` on the main thread of other processes.

Many time out by `signal.alarm`, as math-verify does. On a thread that raises, and the usual
`except Exception: return 0` around it would make every reward 0.
"""

import asyncio
import os
import pickle
import subprocess
import sys
import traceback
import weakref
from typing import Any

from agentic_rl.errors import GraderError
from agentic_rl.runtime.load_object import load_named
from agentic_rl.runtime.service_calls import waiting
from agentic_rl.runtime.workers import share_of_cores

_MOST_PROCESSES = 16  # each imports the user's file, and perhaps torch with it


class ScoreProcesses:
    """The processes that run a verl reward function.

    They start as they are needed. One whose call is cancelled, as at a timeout, is ended.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._idle: list[subprocess.Popen[bytes]] = []
        self._vacancies = asyncio.Semaphore(min(share_of_cores(), _MOST_PROCESSES))
        weakref.finalize(self, _end, self._idle)

    async def call(self, arguments: dict[str, Any]) -> Any:
        with waiting():
            await self._vacancies.acquire()
        used = [self._idle.pop()] if self._idle else []
        try:
            used = used or [self._start()]
            result, error = await asyncio.to_thread(_ask, used[0], arguments)
            self._idle.append(used.pop())
        finally:
            _end(used)
            self._vacancies.release()
        if error:
            raise GraderError(f"compute_score failed:\n{error}")
        return result

    def _start(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, "-m", __name__, self._path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )


def _ask(process: subprocess.Popen[bytes], arguments: dict[str, Any]) -> tuple[Any, str]:
    assert process.stdin
    assert process.stdout
    try:
        pickle.dump(arguments, process.stdin)
        process.stdin.flush()
        return pickle.load(process.stdout)
    except (EOFError, BrokenPipeError):
        raise GraderError(f"compute_score's process ended with status {process.wait()}") from None


def _end(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.kill()
        process.wait()


def _serve(path: str) -> None:
    questions, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what the function prints must not get among the answers
    function = load_named(path, "agent.path")
    while questions.peek(1):
        try:
            answer = pickle.dumps((function(**pickle.load(questions)), ""))
        except Exception:
            answer = pickle.dumps((None, traceback.format_exc()))
        answers.write(answer)
        answers.flush()


if __name__ == "__main__":
    _serve(sys.argv[1])
