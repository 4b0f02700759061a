import asyncio

import numpy as np

from agentic_rl.samplers.gate import GatedSampler
from agentic_rl.samplers.reply import HandedOverError, ReplyRules
from agentic_rl.samplers.routes import first_wanted, routes_of
from tests.support.requests import request


class OneExpert(GatedSampler):
    """An engine that gives every token the same expert, and then is told to hand over."""

    def __init__(self, expert):
        super().__init__(ReplyRules(99, 99, frozenset(), str))
        self._expert = expert

    async def _prompt(self, reply, request): ...

    async def _abort(self, names): ...

    async def _extend(self, reply, request, prompt):
        start = first_wanted(request.known_routes, 0, len(reply.tokens))
        for _ in range(2):
            reply.append(5, -1.0, 0)
        await self.hand_over(1)
        return routes_of(reply.tokens, start, np.full((99, 1, 1), self._expert), 0)


def test_a_reply_that_is_handed_over_keeps_the_routes_that_sampled_it():
    asked = request([3, 4], tokens=6)
    for expert in range(3):
        try:
            sample = asyncio.run(OneExpert(expert).sample(asked))
        except HandedOverError as handed_over:
            asked = handed_over.request
    assert sample.routes.experts.ravel().tolist() == [0, 0, 0, 1, 1, 2, 2]
