"""Sending a request to an engine, and on to another if that one hands it over."""

import asyncio
import itertools
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, NoReturn

from agentic_rl.cluster.actor import Actor, WorkerGroup
from agentic_rl.cluster.load_balancer import Claim, LoadBalancer, Ticket
from agentic_rl.cluster.monitor import join_run
from agentic_rl.cluster.sampler import SamplerActor
from agentic_rl.cluster.streams import following
from agentic_rl.core.sampling import Sample, SampleRequest
from agentic_rl.errors import ProcessDiedError
from agentic_rl.runtime import heartbeat

_REBALANCE_EVERY_S = 0.25
_NUMBERS = itertools.count()


class BalancerActor:
    """Holds the `LoadBalancer` that all of a run's processes ask. No token passes through it."""

    async def start(self, engines: WorkerGroup, episodes: int) -> None:
        join_run()
        max_running = await engines.actors[0].call(SamplerActor.max_running)
        self._balancer = LoadBalancer(len(engines.actors), max_running, episodes)
        self._handing_over: dict[int, asyncio.Task[None]] = {}
        self._rebalancing = asyncio.create_task(self._rebalance(engines))

    async def acquire(self, ticket: Ticket, claim: Claim) -> int:
        return await self._balancer.acquire(ticket, claim)

    async def release(self, ticket: Ticket, sampled: int) -> None:
        self._balancer.release(ticket, sampled)

    async def serve_with(self, engines: list[int]) -> None:
        self._balancer.serve_with(engines)

    async def _rebalance(self, engines: WorkerGroup) -> NoReturn:
        """Keeps asking overloaded engines to hand requests over.

        It waits for no engine, as it would look stuck beside one that is.
        """
        while True:
            heartbeat.beat()
            await asyncio.sleep(_REBALANCE_EVERY_S)
            if all(task.done() for task in self._handing_over.values()):
                self._handing_over = {
                    engine: asyncio.create_task(_hand_over(engines.actors[engine], count))
                    for engine, count in self._balancer.surplus().items()
                }


async def _hand_over(engine: Actor, count: int) -> None:
    with suppress(ProcessDiedError):  # its requests report that
        await engine.call(SamplerActor.hand_over, count)


async def _ask(engine: Actor, request: SampleRequest) -> Sample | SampleRequest:
    if not (listener := request.listener):
        return await engine.call(SamplerActor.sample, request)
    with following(id(engine), partial(engine.call, SamplerActor.news), listener) as address:
        answer = await engine.call(SamplerActor.stream, replace(request, listener=None), *address)
    return replace(answer, listener=listener) if isinstance(answer, SampleRequest) else answer


class SentRouter(NamedTuple):
    """Stands for a `Router` in a call. That has a handle for each engine, which is slow."""

    generation: int
    reference: Any


@dataclass(frozen=True)
class Router:
    """A `Sampler` over all the engines."""

    replicas: WorkerGroup
    balancer: Actor | None = None  # one engine needs none
    generation: int = 0  # how many sets of samplers came before
    others: dict[str, "Router"] = field(default_factory=dict)  # for `roles.models`, by name

    @cached_property
    def sent(self) -> SentRouter:
        return SentRouter(self.generation, self.replicas.put(self))

    async def sample(self, request: SampleRequest) -> Sample:
        answer = await self._send(request, is_moving=False)
        while isinstance(answer, SampleRequest):
            answer = await self._send(answer, is_moving=True)
        return answer

    async def sample_on(self, engine: int, request: SampleRequest) -> Sample:
        """Samples on that very engine, which must be awake."""
        answer: Sample | SampleRequest = request
        while isinstance(answer, SampleRequest):
            answer = await _ask(self.replicas.actors[engine], answer)
        return answer

    async def serve_with(self, engines: list[int]) -> None:
        """From now on, only these engines get requests."""
        if self.balancer:
            await self.balancer.call(BalancerActor.serve_with, engines)

    def kill(self) -> None:
        self.replicas.kill()
        if self.balancer:
            self.balancer.kill()
        for other in self.others.values():
            other.kill()

    async def _send(self, request: SampleRequest, *, is_moving: bool) -> Sample | SampleRequest:
        if not self.balancer:
            return await self.sample_on(0, request)
        caller = os.environ.get(heartbeat.FILE_VARIABLE, "driver")
        ticket = Ticket(caller, os.getpid(), next(_NUMBERS))
        begun, sampled = len(request.begun.ids) if request.begun else 0, 0
        claim = Claim(request.group, request.episode, len(request.prompt_ids) + begun, is_moving)
        try:
            engine = await self.balancer.call(BalancerActor.acquire, ticket, claim)
            answer = await _ask(self.replicas.actors[engine], request)
            sampled = max(0, len(answer.ids) - begun) if isinstance(answer, Sample) else 0
            return answer
        finally:
            await asyncio.shield(self.balancer.call(BalancerActor.release, ticket, sampled))
