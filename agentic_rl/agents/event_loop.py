"""Keeping account of which episode holds the event loop that they all share."""

import asyncio
import threading
import types
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic
from typing import Any

from agentic_rl.agents.black_box import BlackBox
from agentic_rl.core.rollout import EpisodeId


class _ThreadEach(ThreadPoolExecutor):
    """A new daemon thread for each call.

    In a pool, a queued call would use up its episode's timeout, and a hung one would keep the
    process alive.
    """

    def submit(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def run() -> None:
            try:
                future.set_result(call(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        future.set_running_or_notify_cancel()
        threading.Thread(target=run, daemon=True).start()
        return future


@dataclass
class Account:
    """How long an episode's tasks have held the loop."""

    episode: EpisodeId | None  # None once it has ended: a task that it left may serve others
    held_s: float = 0.0

    def close(self) -> None:
        self.episode = None


_ACCOUNT: ContextVar[Account] = ContextVar("account")


class SharedLoop:
    """Takes over the running loop's task factory and its default executor."""

    def __init__(self, black_box: BlackBox | None) -> None:
        self._black_box = black_box
        self._held_s = 0.0  # by all episodes together
        loop = asyncio.get_running_loop()
        loop.set_task_factory(self._make_task)
        loop.set_default_executor(_ThreadEach())

    def start(self, work: Coroutine[Any, Any, Any], account: Account) -> asyncio.Task[Any]:
        """The tasks that it starts in turn go on the same account."""
        token = _ACCOUNT.set(account)
        try:
            return asyncio.create_task(work)
        finally:
            _ACCOUNT.reset(token)

    def clock(self, account: Account) -> float:
        """Seconds that stand still while other episodes hold the loop."""
        return monotonic() - (self._held_s - account.held_s)

    def _make_task(self, loop: Any, work: Any, **options: Any) -> asyncio.Task[Any]:
        if account := _ACCOUNT.get(None):
            task = asyncio.Task(self._charged(work, account), loop=loop, **options)
            task.add_done_callback(lambda _: work.close())  # it may be cancelled before it starts
            return task
        return asyncio.Task(work, loop=loop, **options)

    async def _charged(self, work: Coroutine[Any, Any, Any], account: Account) -> Any:
        try:
            return await self._step_through(work, account)
        except SystemExit as error:  # out of a task, it would end the loop
            raise RuntimeError("a task of the agent's tried to exit") from error

    @types.coroutine
    def _step_through(
        self, work: Coroutine[Any, Any, Any], account: Account
    ) -> Generator[Any, Any, Any]:
        """`await work`, spelled out so that each stretch between two awaits can be timed."""
        resume: Any = work.send
        value = None
        while True:
            started = self._enter(account)
            try:
                awaited = resume(value)
            except StopIteration as end:
                return end.value
            finally:
                self._leave(account, started)
            try:
                resume, value = work.send, (yield awaited)
            except BaseException as error:
                resume, value = work.throw, error

    def _enter(self, account: Account) -> float:
        if self._black_box:
            self._black_box.running(account.episode)
        return monotonic()

    def _leave(self, account: Account, started: float) -> None:
        held_s = monotonic() - started
        account.held_s += held_s
        self._held_s += held_s
        if self._black_box:
            self._black_box.running(None)
