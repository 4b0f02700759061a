"""Grading maths answers with math-verify, in processes that can be killed."""

import asyncio
import json
import os
import select
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from agentic_rl.rewards.errors import GraderError

_START_TIMEOUT_S = 120.0

# Each of these threads owns one worker process. Threads, unlike asyncio's pipes, serve any loop.
_threads = ThreadPoolExecutor(max_workers=min(8, os.cpu_count() or 1), thread_name_prefix="grader")
_own = threading.local()


async def grade_math(response: str, answer: str | float, *, timeout_s: float = 10.0) -> float:
    """1.0 if the response's final answer equals `answer` mathematically, else 0.0.

    `answer` is a number, LaTeX, or a worked solution that ends in GSM8K's `#### answer`.
    The time limit counts from the start of the work, not from the call.
    """
    if not isinstance(response, str):
        raise TypeError(f"response must be a string, such as reply.text, not {response!r:.80}")
    if not isinstance(answer, str | int | float):
        raise TypeError(f"answer must be a string or a number, not {answer!r:.80}")
    return await asyncio.wrap_future(_threads.submit(_grade, response, answer, timeout_s))


def _grade(response: str, answer: str | float, timeout_s: float) -> float:
    if not hasattr(_own, "worker") or not _own.worker.is_alive():
        _own.worker = _Worker()
    verdict = _own.worker.ask({"response": response, "answer": answer}, timeout_s)
    if "error" in verdict:
        raise GraderError(verdict["error"])
    return float(verdict["correct"])


class _Worker:
    """It ends when its input closes, so it cannot outlive this process."""

    def __init__(self) -> None:
        command = [sys.executable, "-m", f"{__package__}.maths_worker"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._stop = weakref.finalize(self, _kill, self._process)
        self._receive(_START_TIMEOUT_S)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, question: dict[str, Any], timeout_s: float) -> Any:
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
        problem = "died" if answered else f"gave no answer within {timeout_s:g} s"
        raise GraderError(f"the maths grader {problem}")


def _kill(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()
