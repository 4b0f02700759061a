import asyncio

import pytest

from agentic_rl.services import pacing
from agentic_rl.services.pacing import ApiConfig, Pacer


async def starts_now(pacer, tokens=1):
    try:
        return await asyncio.wait_for(pacer.start(tokens), 0.05)
    except asyncio.TimeoutError:
        return None


def test_a_burst_of_429s_halves_once_and_successes_recover():
    async def run():
        pacer = Pacer(ApiConfig(max_concurrency=8))
        tickets = [await pacer.start(1) for _ in range(8)]
        assert not await starts_now(pacer)
        for ticket in tickets:
            pacer.throttled(ticket, 0)
            pacer.end()
        assert [bool(await starts_now(pacer)) for _ in range(5)] == [True] * 4 + [False]
        for _ in range(30):
            pacer.succeeded(ticket, 1)
        assert pacer.concurrency == 8

    asyncio.run(run())


@pytest.mark.parametrize(
    "limits", [ApiConfig(requests_per_minute=2), ApiConfig(tokens_per_minute=100)]
)
def test_a_minutes_allowance(limits, monkeypatch):
    async def run():
        monkeypatch.setattr(pacing, "monotonic", lambda: now)
        pacer = Pacer(limits)
        pacer.succeeded(await pacer.start(90), tokens=40)
        assert await starts_now(pacer, 60)
        assert not await starts_now(pacer)
        monkeypatch.setattr(pacing, "monotonic", lambda: now + 60)
        assert await starts_now(pacer, 500)

    now = 0.0
    asyncio.run(run())
