"""Ctrl-C and SIGTERM."""

import asyncio
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from agentic_rl.runtime.log import logger

INTERRUPTED = "interrupted; the same command resumes"
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class SecondSignal(KeyboardInterrupt):
    """The user would not wait for the run to save."""


def interrupting() -> AbstractContextManager[None]:
    """Inside this, both end the command at once. Enter it again after Ray has set its own."""
    return _handled(signal.default_int_handler)


@contextmanager
def stop_requests(at_once: Callable[[], None]) -> Iterator[asyncio.Event]:
    """The first signal calls `at_once` and sets the event. Ctrl-C after that ends the command.

    SIGTERM again does not, as schedulers and wrapper scripts send it several times.
    """
    loop, stop, signals = asyncio.get_running_loop(), asyncio.Event(), []

    def handle(number: int, _: object) -> None:
        signals.append(number)
        if len(signals) > 1:
            if number == signal.SIGINT:
                raise SecondSignal
            return
        at_once()
        loop.call_soon_threadsafe(stop.set)
        loop.call_soon_threadsafe(logger.warning, "saving, then stopping; Ctrl-C now stops at once")

    with _handled(handle):
        yield stop


@contextmanager
def _handled(handler: Any) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old or signal.SIG_DFL)
