"""Calling a web service on a tool's behalf."""

import asyncio
from typing import Any

_RETRY_DELAYS_S = (0.5, 2.0, 8.0)
_TIMEOUT_S = 60.0
_MAX_RESPONSE_BYTES = 2**24


class ServiceError(Exception):
    def __init__(self, url: str, status: int, body: str) -> None:
        super().__init__(f"{url} answered {status}: {body:.300}")
        self.status = status


async def post(url: str, body: dict[str, Any], headers: dict[str, str]) -> str:
    """Tries again while the service is busy or away."""
    import aiohttp

    for delay_s in _RETRY_DELAYS_S:
        try:
            return await _post_once(url, body, headers)
        except (ServiceError, aiohttp.ClientConnectionError, asyncio.TimeoutError) as error:
            if isinstance(error, ServiceError) and error.status != 429 and error.status < 500:
                raise
        await asyncio.sleep(delay_s)
    return await _post_once(url, body, headers)


async def _post_once(url: str, body: dict[str, Any], headers: dict[str, str]) -> str:
    import aiohttp

    timeout, data = aiohttp.ClientTimeout(_TIMEOUT_S), b""
    async with (
        aiohttp.ClientSession(timeout=timeout, trust_env=True) as session,
        session.post(url, json=body, headers=headers, allow_redirects=False) as response,
    ):
        while len(data) < _MAX_RESPONSE_BYTES and (more := await response.content.readany()):
            data += more
    if response.status != 200:
        raise ServiceError(url, response.status, data.decode(errors="replace"))
    return data.decode(errors="replace")
