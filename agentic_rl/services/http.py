"""One request to a web service, and the rule for sending it again."""

import asyncio
import ipaddress
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import tenacity

from agentic_rl.errors import UserError

FIRST_DELAY_S, _LONGEST_DELAY_S = 0.5, 60.0
_CONNECT_TIMEOUT_S = 30.0
_MAX_RESPONSE_BYTES = 2**24
_PASSING = (408, 409, 429)


class ServiceError(Exception):
    """A call that failed. The message holds no key; `body` is as the service wrote it."""

    def __init__(
        self, message: str, status: int = 0, body: str = "", retry_after_s: float = 0.0
    ) -> None:
        super().__init__(message)
        self.status, self.body, self.retry_after_s = status, body, retry_after_s

    @property
    def may_pass(self) -> bool:
        """Whether the same call could succeed later."""
        return not 300 <= self.status < 500 or self.status in _PASSING


class NoConnectionError(ServiceError):
    """The service could not be reached, or the connection broke."""


class StalledError(ServiceError):
    """The service did not finish its answer in time."""


async def request(
    url: str, body: Mapping[str, Any] | None, headers: Mapping[str, str], timeout_s: float
) -> str:
    """The text that answers a POST, or a GET if there is no body. No other host gets either."""
    import aiohttp

    async def refuse_other_hosts(_: object, __: object, redirect: Any) -> None:
        target = urljoin(str(redirect.url), redirect.response.headers.get("Location", ""))
        if origin(target) != origin(str(redirect.url)):
            message = f"{shown(url)} redirects to another host, {shown(target)}"
            raise ServiceError(message, redirect.response.status)

    tracing, data = aiohttp.TraceConfig(), bytearray()
    tracing.on_request_redirect.append(refuse_other_hosts)
    method, proxy = "GET" if body is None else "POST", proxy_for(url)
    timeout = aiohttp.ClientTimeout(timeout_s, sock_connect=_CONNECT_TIMEOUT_S)
    try:
        # Not `trust_env`, which would also send passwords from ~/.netrc.
        async with (
            aiohttp.ClientSession(timeout=timeout, trace_configs=[tracing]) as session,
            session.request(method, url, json=body, headers=headers, proxy=proxy) as response,
        ):
            while len(data) < _MAX_RESPONSE_BYTES and (more := await response.content.readany()):
                data += more
    except aiohttp.ClientError as error:
        cause = getattr(error, "message", None) or error  # its own text can hold a proxy's password
        raise NoConnectionError(f"{shown(url)}: {cause}") from None
    except asyncio.TimeoutError:
        raise StalledError(f"{shown(url)} gave no answer within {timeout_s:g} s") from None
    text = data.decode(errors="replace")
    if response.status != 200:
        message = f"{shown(url)} answered {response.status}: {masked(text, headers)}"
        wait_s = _retry_after_s(response.headers.get("Retry-After", ""))
        raise ServiceError(message, response.status, text, wait_s)
    return text


def retrying(
    attempts: int, before_wait: Callable[[ServiceError, float], None] = lambda *_: None
) -> tenacity.AsyncRetrying:
    """Repeats a call whose error may pass, after a growing delay or the service's Retry-After."""
    backoff = tenacity.wait_exponential(FIRST_DELAY_S, _LONGEST_DELAY_S)
    jitter = tenacity.wait_random(0, FIRST_DELAY_S)
    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(lambda e: isinstance(e, ServiceError) and e.may_pass),
        stop=tenacity.stop_after_attempt(attempts),
        wait=lambda state: max(backoff(state), _error(state).retry_after_s) + jitter(state),
        before_sleep=lambda state: before_wait(_error(state), state.upcoming_sleep),
        reraise=True,
    )


def origin(url: str) -> tuple[str, str | None, int]:
    """A URL's scheme, host and port, which together say who gets a request."""
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def proxy_for(url: str) -> str | None:
    """The proxy that the usual variables name for a URL. This machine's own URLs have none."""
    scheme, host, port = origin(url)
    if not host or _is_this_machine(host) or proxy_bypass(f"{host}:{port}"):
        return None
    proxy = getproxies().get(scheme) or getproxies().get("all")
    if proxy and proxy.startswith("socks"):
        raise UserError(f"a SOCKS proxy cannot be used; set {scheme}_proxy to an HTTP proxy")
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"


def shown(url: str) -> str:
    """A URL without its password and query, either of which may be a key."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def masked(text: str, headers: Mapping[str, str]) -> str:
    """The start of a service's text, without any key that it repeats from these headers."""
    for value in headers.values():
        text = text.replace(value.removeprefix("Bearer "), "***")
    return text[:500]


def _is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified  # servers print 0.0.0.0 as their address


def _retry_after_s(header: str) -> float:
    from urllib3.exceptions import InvalidHeader
    from urllib3.util import Retry

    if re.fullmatch(r"\d{1,5}\.\d+", header):  # not in the standard, but some services send it
        return float(header)
    try:
        return Retry().parse_retry_after(header)
    except InvalidHeader:
        return 0.0


def _error(state: tenacity.RetryCallState) -> ServiceError:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, ServiceError)
    return error
