"""Stopping when asked, at a point from which the run can resume."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from agentic_rl.core.errors import UserError

_Result = TypeVar("_Result")


class StoppedError(UserError):
    def __str__(self) -> str:
        return "stopped on request; the same command resumes"


async def unless_stopped(work: Awaitable[_Result], stop: asyncio.Event) -> _Result:
    """For work that can be dropped and done again."""
    working, stopping = asyncio.ensure_future(work), asyncio.create_task(stop.wait())
    try:
        await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
        if stop.is_set():
            raise StoppedError
        return working.result()
    finally:
        working.cancel()
        stopping.cancel()
