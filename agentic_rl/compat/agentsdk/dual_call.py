"""One call that suits both kinds of plugin: those that block on it, and those that await it."""

import asyncio
from collections import UserDict
from collections.abc import Coroutine, Generator
from concurrent.futures import Future
from functools import cached_property
from typing import Any

Response = dict[str, Any]


def blocking_or_awaitable(future: Future[Response]) -> Any:
    """A value that can be read as the response or awaited for it."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return _Finished(future)
    return _Pending(future)  # blocking now would make the loop's calls run one by one


class _Awaitable(Coroutine[Any, Any, Response]):
    """A full coroutine, because `asyncio.run` and `create_task` accept nothing less."""

    _future: Future[Response]

    @cached_property
    def _steps(self) -> Generator[Any, None, Response]:
        return asyncio.wrap_future(self._future).__await__()

    def __await__(self) -> Generator[Any, None, Response]:
        return self._steps

    def send(self, value: Any) -> Any:
        return self._steps.send(value)

    def throw(self, *error: Any) -> Any:
        return self._steps.throw(*error)

    def close(self) -> None:
        self._future.cancel()

    def __hash__(self) -> int:
        return id(self)  # asyncio.gather keeps its arguments in a dict


class _Finished(_Awaitable, Response):  # type: ignore[misc]
    def __init__(self, future: Future[Response]) -> None:
        super().__init__(future.result())
        self._future = future

    def __reduce__(self) -> tuple[type, tuple[Response]]:
        return dict, (dict(self),)  # copies and pickles leave the future behind


class _Pending(_Awaitable, UserDict[str, Any]):
    def __init__(self, future: Future[Response]) -> None:
        self._future = future

    @cached_property
    def data(self) -> Response:  # type: ignore[override]
        return self._future.result()
