"""An engine behind a gate: requests reach it only while it is wholly awake."""

import asyncio
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from agentic_rl.core.routes import Routes
from agentic_rl.core.sampling import Sample, SampleRequest
from agentic_rl.samplers.reply import GrowingReply, ReplyRules
from agentic_rl.samplers.routes import with_known


class GatedSampler(ABC):
    """Closing the gate aborts the requests under way. Each is sent again with its tokens so far."""

    def __init__(self, rules: ReplyRules) -> None:
        self._rules = rules
        self._version: int | None = 0  # None while the weights are discarded or half loaded
        self._open = asyncio.Event()
        self._open.set()
        self._names = map(str, itertools.count())
        self._in_engine: dict[str, GrowingReply] = {}  # by name
        self._is_leaving: dict[GrowingReply, bool] = {}  # all that are under way, oldest first
        self.reused_tokens = 0  # of prompts, from the prefix cache

    async def sample(self, request: SampleRequest) -> Sample:
        reply = GrowingReply(request, self._rules)
        routes = request.begun.routes if request.begun else None
        self._is_leaving[reply] = False
        try:
            while not reply.finish_reason:
                # Before the gate, as images take long, and a pause would wait for them.
                prompt = await self._prompt(reply, request)
                while not (self._open.is_set() or self._is_leaving[reply]):
                    await self._open.wait()
                if self._is_leaving[reply]:
                    raise reply.handed_over(routes)
                if more := await self._extend(reply, request, prompt):
                    routes = routes.continued_by(more) if routes else more
                    request = with_known(request, routes)
        finally:
            del self._is_leaving[reply]
        return replace(reply.result(), routes=routes)

    async def hand_over(self, most: int) -> None:
        """One that the engine has not yet added misses its abort, and is simply finished here."""
        self._is_leaving |= dict.fromkeys(list(self._is_leaving)[::-1][:most], True)
        if not self._open.is_set():  # those at the gate look again, and find it still closed
            self._open.set()
            self._open.clear()
        if names := [name for name, reply in self._in_engine.items() if self._is_leaving[reply]]:
            await self._abort(names)

    @abstractmethod
    async def _prompt(self, reply: GrowingReply, request: SampleRequest) -> Any:
        """The prompt and the reply so far, as the engine takes them."""

    @abstractmethod
    async def _extend(
        self, reply: GrowingReply, request: SampleRequest, prompt: Any
    ) -> Routes | None:
        """Adds tokens, all of one version, until the reply ends or is aborted.

        Meanwhile `_in_engine` holds it. Returns the routes that the request lacks, if it has any.
        """

    @abstractmethod
    async def _abort(self, names: list[str]) -> None:
        """Tells the engine to end these requests, each of which returns its tokens so far."""

    async def _close_gate(self) -> None:
        self._open.clear()
        while self._in_engine:  # again, in case a request was past the gate but not yet added
            await self._abort(list(self._in_engine))
            await asyncio.sleep(0.001)

    def _forget_version(self) -> None:
        """An update begins with this."""
        if self._open.is_set():
            raise RuntimeError("the sampler must be paused or asleep to load weights")
        self._version = None

    def _require_version(self) -> None:
        """Waking begins with this."""
        if self._version is None:
            raise RuntimeError("the sampler cannot wake: its last weight update did not finish")


def take_token(
    reply: GrowingReply,
    token: int,
    logprob: float,
    version: int,
    likeliest: Iterable[tuple[int, float]],
) -> None:
    """An engine may run on past a reply's end, and what it adds then is dropped."""
    if not math.isfinite(logprob):
        raise FloatingPointError("the model's logits are not finite; its weights have diverged")
    if not reply.finish_reason:
        reply.append(token, logprob, version, likeliest)


def require_replaced(missed: list[list[str]]) -> None:
    """Takes the names of the weights that an update missed, from each device."""
    if names := set().union(*missed):
        raise ValueError(f"the sampler got no new value for {', '.join(sorted(names))}")
