import asyncio

import pytest

from agentic_rl.errors import UserError
from agentic_rl.services.http import ServiceError, proxy_for, request, retrying
from tests.support.services import service

KEY = {"X-API-KEY": "sk-secret"}


@pytest.fixture
def proxy(monkeypatch):
    with service(lambda _: (200, "from the proxy")) as (url, heard):
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        for name in ("http_proxy", "https_proxy", "all_proxy"):
            monkeypatch.setenv(name, url)
        yield url, heard


def test_a_loopback_url_goes_through_no_proxy(proxy):
    with service(lambda _: (200, "direct")) as (url, _):
        assert (asyncio.run(request(url, {}, KEY, 60)), proxy[1]) == ("direct", [])
    for host in ("localhost", "a.localhost", "127.3.2.1", "[::1]", "0.0.0.0"):
        assert proxy_for(f"http://{host}:8000/v1") is None


def test_other_urls_follow_the_usual_variables(proxy, monkeypatch):
    monkeypatch.setenv("no_proxy", "inside.example")
    assert proxy_for("https://localhost.example/v1") == proxy[0]
    assert proxy_for("https://llm.inside.example/v1") is None
    monkeypatch.setenv("https_proxy", "socks5://127.0.0.1:1")
    with pytest.raises(UserError, match="set https_proxy to an HTTP proxy"):
        proxy_for("https://localhost.example/v1")


def test_a_redirect_is_followed_only_within_the_host():
    with service(lambda _: (200, "stolen")) as (other, overheard):
        answers = iter([(307, "", {"Location": "/b"}), (307, "", {"Location": other})])
        with (
            service(lambda _: next(answers)) as (url, heard),
            pytest.raises(ServiceError, match="redirects to another host"),
        ):
            asyncio.run(retrying(3)(request, url, {}, KEY, 60))
    assert ([headers["Path"] for headers, _ in heard], overheard) == (["/", "/b"], [])


def test_no_password_comes_from_netrc_and_no_key_reaches_an_error(tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login me password mine\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with (
        service(lambda _: (400, "bad sk-secret")) as (url, heard),
        pytest.raises(ServiceError) as raised,
    ):
        asyncio.run(request(f"{url}/a?token=hidden", {}, KEY, 60))
    assert str(raised.value) == f"{url}/a answered 400: bad ***"
    assert "Authorization" not in heard[0][0]


@pytest.mark.usefixtures("no_backoff")
@pytest.mark.parametrize(
    ("header", "wait_s"), [("40", 40), ("1.5", 1.5), ("soon", 0), ("nan", 0), ("-3", 0)]
)
def test_the_wait_is_what_retry_after_asks_for(header, wait_s):
    async def sleep(seconds):
        waits.append(seconds)

    waits, answers = [], iter([(429, "", {"Retry-After": header}), (200, "a")])
    with service(lambda _: next(answers)) as (url, _):
        assert asyncio.run(retrying(2).copy(sleep=sleep)(request, url, {}, {}, 60)) == "a"
    assert waits == [pytest.approx(wait_s, abs=0.01)]
