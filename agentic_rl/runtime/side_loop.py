"""An event loop on a thread of its own, for what must go on while another loop is blocked."""

import asyncio
import contextvars
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class SideLoop:
    """An event loop on a daemon thread, which lasts as long as the process."""

    def __init__(self, name: str) -> None:
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name=name, daemon=True).start()

    def submit(self, work: Coroutine[Any, Any, _Result]) -> Future[_Result]:
        return contextvars.Context().run(asyncio.run_coroutine_threadsafe, work, self._loop)

    def run(self, work: Coroutine[Any, Any, _Result]) -> asyncio.Future[_Result]:
        """Returns a future to await from any other loop. Cancelling it cancels the work."""
        return asyncio.wrap_future(self.submit(work))
