"""Devices that compute nothing and only take time, on a clock that skips all waiting.

They stand behind the real actors, router, weight sync and loop. An id stands for 64 tokens.
"""

import asyncio
import heapq
import itertools
import selectors
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from agentic_rl.batching.micro_batches import Sizing
from agentic_rl.batching.shares import Share, SharePass
from agentic_rl.batching.sorted_rows import Cost
from agentic_rl.cluster.actor import WorkerGroup
from agentic_rl.cluster.router import BalancerActor, Router
from agentic_rl.cluster.sampler import SamplerActor
from agentic_rl.core.model import TokenOutputs
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.core.sampling import Sample, SampleRequest
from agentic_rl.samplers.reply import HandedOverError

TOKENS_AN_ID = 64
# An 8B model in bfloat16, on devices of 64 GiB that do 100 TFLOP/s and read 1.2 TB/s.
PASS_S = 0.015  # to read the weights
CACHED_TOKEN_S = 1.2e-7  # in each pass, to read its keys and values
PREFILL_TOKEN_S = 1.6e-4
TRAINED_TOKEN_S = 6e-4  # on one device
CACHE_TOKENS, MAX_RUNNING = 240_000, 256
OFFLOAD_S, SYNC_S = 2.0, 5.0


class _Skipping(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[Any]:
        if timeout is None:
            raise RuntimeError("every task waits for another")
        self.now += timeout
        return []


class SimulatedLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        super().__init__(clock := _Skipping())
        self.time = lambda: clock.now

    def run_in_executor(self, executor: Any, work: Callable[..., Any], *args: Any) -> Any:
        (done := self.create_future()).set_result(work(*args))
        return done


def simulate(work: Awaitable[Any]) -> Any:
    loop = SimulatedLoop()
    try:
        return loop.run_until_complete(work)
    finally:
        while tasks := [task for task in asyncio.all_tasks(loop) if task.cancel()]:
            loop.run_until_complete(asyncio.wait(tasks))
        loop.close()


@dataclass
class LocalActor:
    code: Any
    calls, answers, relay = 0, 0, None

    async def call(self, method: Any, *args: Any) -> Any:
        if method.__name__ != "__ray_ready__":
            return await getattr(self.code, method.__name__)(*args)
        return None


class LocalGroup(WorkerGroup):
    def put(self, value: Any) -> Any:
        return value


@dataclass(eq=False)
class _Reply:
    request: SampleRequest
    result: asyncio.Future[Sample]
    version: int | None  # of its first id
    done: float  # ids, up to when it last started to run
    offset: float = 0.0  # the engine's count of passes less `done`, while it runs

    @property
    def whole(self) -> int:
        return len(self.request.prompt_ids) + self.request.settings.max_new_tokens


class Engine:
    """Continuous batching with a prefix cache. A request starts once its whole reply fits."""

    is_dead, max_running = False, MAX_RUNNING

    def __init__(self) -> None:
        self.waiting: deque[_Reply] = deque()
        self.running: dict[_Reply, None] = {}
        self._ends: list[tuple[float, int, _Reply]] = []
        self._cached: dict[tuple[int, ...], int] = {}
        self._passes = self._rate = self._since = 0.0  # in ids, and ids a second
        self._version, self._is_awake, self._numbers = 0, True, itertools.count()
        self._timer: asyncio.TimerHandle | None = None

    async def sample(self, request: SampleRequest) -> Sample:
        if request.urgent:  # a probe, whose ids are single tokens
            ids = [0] * (length := request.settings.max_new_tokens)
            await asyncio.sleep(length * PASS_S)
            return Sample(ids, [-1.0] * length, "length", self._version)
        begun, result = request.begun, asyncio.get_running_loop().create_future()
        reply = _Reply(request, result, begun and begun.version, len(begun.ids) if begun else 0)
        self.waiting.append(reply)
        self._update()
        return await result

    async def hand_over(self, most: int) -> None:
        self._update()
        for reply in [*self.running, *self.waiting][::-1][:most]:
            self._stop(reply) if reply in self.running else self.waiting.remove(reply)
            begun = self._sample(reply, int(reply.done)) if reply.done >= 1 else None
            reply.result.set_exception(HandedOverError(replace(reply.request, begun=begun)))
        self._update()

    async def pause(self) -> None:
        self._is_awake = False
        self._update()
        for reply in list(self.running)[::-1]:
            self._stop(reply)
            self.waiting.appendleft(reply)

    sleep = pause

    async def begin_update(self) -> None:
        self._cached.clear()

    async def finish_update(self, version: int) -> None:
        self._version = version

    async def wake(self) -> None:
        self._is_awake = True
        self._update()

    def _update(self) -> None:
        """`_since` lies ahead while prompts are being read, which holds up decoding."""
        loop = asyncio.get_running_loop()
        self._passes += self._rate * max(0.0, loop.time() - self._since)
        self._since = max(self._since, loop.time())
        while self._ends and self._ends[0][0] <= self._passes + 1e-6:
            if (reply := heapq.heappop(self._ends)[2]) in self.running:
                self._stop(reply)
                if not reply.result.done():
                    reply.result.set_result(self._sample(reply, round(reply.done)))
        self._start_waiting()
        if self._timer:
            self._timer.cancel()
        self._rate = 0.0
        if self.running and self._is_awake:
            ahead = self._ends[0][0] - self._passes
            lengths = (len(r.request.prompt_ids) + self._passes - r.offset for r in self.running)
            cached = (sum(lengths) + len(self.running) * ahead / 2) * TOKENS_AN_ID
            self._rate = 1 / (TOKENS_AN_ID * (PASS_S + cached * CACHED_TOKEN_S))
            self._timer = loop.call_at(self._since + ahead / self._rate, self._update)

    def _start_waiting(self) -> None:
        room = CACHE_TOKENS / TOKENS_AN_ID - sum(reply.whole for reply in self.running)
        while self._is_awake and self.waiting and len(self.running) < MAX_RUNNING:
            if (room := room - self.waiting[0].whole) < 0:
                return
            self.running[reply := self.waiting.popleft()] = None
            request, reply.offset = reply.request, self._passes - reply.done
            reply.version = self._version if reply.version is None else reply.version
            own, of_group = (request.group, request.episode), (request.group,)
            known = self._cached.get(own) or self._cached.get(of_group, 0)
            unread = max(0, len(request.prompt_ids) + reply.done - known)
            self._since += unread * TOKENS_AN_ID * PREFILL_TOKEN_S
            self._cached.setdefault(of_group, request.prompt_ids.count(request.prompt_ids[0]))
            end = reply.offset + request.settings.max_new_tokens
            heapq.heappush(self._ends, (end, next(self._numbers), reply))

    def _stop(self, reply: _Reply) -> None:
        del self.running[reply]
        self._ends = sorted(entry for entry in self._ends if entry[2] is not reply)
        request, reply.done = reply.request, self._passes - reply.offset
        self._cached[request.group, request.episode] = len(request.prompt_ids) + int(reply.done)

    def _sample(self, reply: _Reply, length: int) -> Sample:
        return Sample([reply.request.episode] * length, [-1.0] * length, "stop", reply.version)


class _Unwatched(SamplerActor):
    def _watch(self) -> None:
        """No watchdog reads its beats, which would take most of a simulation's time."""


async def start_engines(engines: list[Engine], episodes: int) -> Router:
    group = LocalGroup([LocalActor(_Unwatched()) for _ in engines])
    for actor, engine in zip(group.actors, engines, strict=True):
        backend = SimpleNamespace(open=lambda _, engine=engine: asyncio.sleep(0, engine))
        await actor.call(SamplerActor.start, Path(), SimpleNamespace(families=(), backend=backend))
    await (balancer := LocalActor(BalancerActor())).call(BalancerActor.start, group, episodes)
    return Router(group, balancer)


class ModelCopy:
    """One data-parallel copy of the trainer, on `devices` devices."""

    def __init__(self, devices: int, copies: int) -> None:
        self._devices, self._copies = devices, copies
        self.busy_s = 0.0

    async def sizing(self, role: str) -> Sizing:
        layout, ids = Parallelism(data=self._copies), 2**17 // TOKENS_AN_ID
        return Sizing(layout, Cost(1, 0, 0), 1, False, False, ids, False, ids, ids, False)

    async def run_pass(self, role: str, share: Share, loss: Any, routes: None) -> SharePass:
        ids, token_s = len(share.rows.ids), TRAINED_TOKEN_S if loss else PREFILL_TOKEN_S
        self.busy_s += (seconds := ids * TOKENS_AN_ID * token_s / self._devices)
        await asyncio.sleep(seconds)
        logprobs = -torch.ones(len(share.column_index))
        return SharePass(TokenOutputs(logprobs, -logprobs), share.column_index, ids)

    async def step(self, role: str, lr: float, denominator: float) -> float:
        return 1.0

    async def offload(self, what: str) -> None:
        await asyncio.sleep(OFFLOAD_S / 2)

    async def restore(self) -> None:
        await asyncio.sleep(OFFLOAD_S)

    async def send_weights(self, bucket_bytes: int, role: str) -> None:
        await asyncio.sleep(SYNC_S)
