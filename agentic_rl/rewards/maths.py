"""Grading maths answers with math-verify, in processes that can be killed."""

import asyncio
import json
import math
import os
import select
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from agentic_rl.errors import GraderError
from agentic_rl.rewards.answers import after_thought
from agentic_rl.runtime.service_calls import noted_outage, waiting

_STALL_S = 120.0  # a worker that is silent for this long, beyond its time limit, is broken
_WRONG = {"correct": False}

# Each of these threads owns one worker process. Threads, unlike asyncio's pipes, serve any loop.
_threads = ThreadPoolExecutor(max_workers=min(8, os.cpu_count() or 1), thread_name_prefix="grader")
_own = threading.local()


async def grade_math(
    response: str | None, answer: str | float, *, timeout_s: float = 10.0
) -> float:
    """1.0 if the response's final answer equals `answer` mathematically, else 0.0.

    `answer` is a number, LaTeX, or a worked solution that ends in GSM8K's `#### answer`.
    A response that takes more than `timeout_s` of processor time to check is wrong, and so is one
    that crashes the checker.
    """
    response = after_thought(response)
    if not isinstance(answer, str | int | float):
        raise TypeError(f"answer must be a string or a number, not {answer!r:.80}")
    if isinstance(answer, bool) or (isinstance(answer, float) and math.isnan(answer)):
        raise GraderError(f"the reference answer {answer} holds no maths")
    if not timeout_s > 0:
        raise ValueError(f"timeout_s must be above 0, not {timeout_s}")
    question = {"response": response, "answer": str(answer), "timeout_s": timeout_s}
    try:
        with waiting():
            verdict = await asyncio.wrap_future(_threads.submit(_verdict, question))
    except (GraderError, OSError) as error:
        noted_outage(error)
        raise
    if "error" in verdict:  # in the reference
        raise GraderError(verdict["error"])
    return float(verdict["correct"])


def _verdict(question: dict[str, Any]) -> Any:
    """A worker's verdict. One death may be chance; if a new worker dies too, it is "wrong"."""
    for _ in range(2):
        if not hasattr(_own, "worker") or not _own.worker.is_alive():
            _own.worker = _Worker()
        if verdict := _own.worker.ask(question, question["timeout_s"] + _STALL_S):
            return verdict
    return _WRONG


class _Worker:
    """A grading process. It ends when its input closes, so it cannot outlive this one."""

    def __init__(self) -> None:
        command = [sys.executable, "-m", f"{__package__}.maths_worker"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._stop = weakref.finalize(self, _kill, self._process, os.getpid())
        if not self._receive(_STALL_S):
            raise GraderError("the maths grader died as it started")

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, question: dict[str, Any], timeout_s: float) -> Any:
        """The verdict, or None if the process died."""
        assert self._process.stdin
        self._process.stdin.write(json.dumps(question).encode() + b"\n")
        self._process.stdin.flush()
        return self._receive(timeout_s)

    def _receive(self, timeout_s: float) -> Any:
        assert self._process.stdout
        answered, _, _ = select.select([self._process.stdout], [], [], timeout_s)
        if answered and (line := self._process.stdout.readline()):
            return json.loads(line)
        self._stop()
        if self._process.returncode == -signal.SIGPROF:  # its own time limit, as on 9^9^9^9
            return _WRONG
        if not answered:
            raise GraderError(f"the maths grader gave no answer within {timeout_s:g} s")
        return None


def _kill(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:  # a fork drops the other threads' workers, and would wait for ever
        process.kill()
        process.communicate()
