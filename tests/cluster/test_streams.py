"""Streamed replies through the router. Arguments and answers are pickled, as by Ray."""

import asyncio
import pickle
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial

from agentic_rl.cluster import sampler as actors
from agentic_rl.cluster import streams
from agentic_rl.cluster.actor import WorkerGroup
from agentic_rl.cluster.router import BalancerActor, Router
from agentic_rl.samplers.gate import GatedSampler
from agentic_rl.samplers.reply import ReplyRules
from tests.support.requests import request


class Counting(GatedSampler):
    """Its reply is 0, 1, 2 and so on, as far as the test allows."""

    is_dead, max_running, allowed = False, 99, 0

    def __init__(self):
        super().__init__(ReplyRules(99, 99, frozenset(), str))

    async def _prompt(self, reply, request): ...

    async def _abort(self, names): ...

    async def _extend(self, reply, request, prompt):
        await asyncio.sleep(0.001)
        if len(reply.logprobs) < self.allowed:
            reply.append(len(reply.logprobs), -1.0, 0)

    async def sleep(self): ...


class Pickling:
    def __init__(self, code):
        self.code, self.called = code, Counter()

    async def call(self, method, *args):
        self.called[method.__name__] += 1
        answer = await method(self.code, *pickle.loads(pickle.dumps(args)))
        return pickle.loads(pickle.dumps(answer))


def test_replies_are_followed_together_and_from_one_engine_to_the_next(monkeypatch):
    monkeypatch.setattr(actors, "open_sampler", lambda *_: asyncio.sleep(0, Counting()))
    monkeypatch.setattr(streams, "_FETCH_EVERY_S", 0.001)
    heard = defaultdict(dict)

    async def allow(tokens):
        monkeypatch.setattr(Counting, "allowed", tokens)
        while [len(heard[n]) for n in range(20)] != [tokens] * 20:
            await asyncio.sleep(0.001)

    async def scenario():
        first, second = engines = [Pickling(actors.SamplerActor()) for _ in range(2)]
        for engine in engines:
            await engine.code.start(None, None)
        await (balancer := BalancerActor()).start(WorkerGroup(engines), 20)
        router = Router(WorkerGroup(engines), Pickling(balancer))
        await router.serve_with([0])
        monkeypatch.setattr(Counting, "allowed", 1)
        await router.sample(request(tokens=1))
        assert first.called.keys() == {"max_running", "sample"}
        listeners = (partial(lambda n, at, t: heard[n].setdefault(at, t.id), n) for n in range(20))
        asked = (replace(request(tokens=9), listener=listener) for listener in listeners)
        replies = asyncio.gather(*map(router.sample, asked))
        await allow(3)
        assert len(streams._readers) == 1
        await router.serve_with([1])
        await first.code.leave()
        await allow(8)
        assert second.called["stream"] == 20
        Counting.allowed = 9
        return await replies, [engine.code._outboxes._by_reader for engine in engines]

    samples, left = asyncio.run(scenario())
    assert [sample.ids for sample in samples] == [list(range(9))] * 20
    assert all(list(heard[n].items())[:8] == list(enumerate(range(8))) for n in range(20))
    assert (left, streams._readers) == ([{}, {}], {})
