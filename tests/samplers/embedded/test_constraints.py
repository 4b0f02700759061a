import asyncio

import pytest

from agentic_rl.samplers.reply import GrowingReply
from tests.support import reference, schemas
from tests.support.local import make_sampler
from tests.support.requests import bound_request, request


def test_logprobs_are_those_among_the_allowed_tokens_and_a_failure_is_one_replys(tiny):
    sampler, model = make_sampler(tiny()), reference.load(tiny())
    asked = [
        ("", bound_request(seed=1)),
        ("", bound_request(temperature=0)),
        ('{"a": "t', bound_request('{"a": "t', top_k=2)),
        (None, request()),
    ]

    async def scenario():
        requests = [bound_request(schema=schemas.DEAD_END), *(each for _, each in asked)]
        return await asyncio.gather(*map(sampler.sample, requests), return_exceptions=True)

    error, *samples = asyncio.run(scenario())
    assert "could not be held to its schema" in str(error)
    for (begun, each), sample in zip(asked, samples, strict=True):
        assert begun is None or begun + schemas.spelled(sample.ids) in schemas.ANSWERS
        expected = schemas.logprobs(model, each, sample, begun)
        assert sample.logprobs == pytest.approx(expected, abs=1e-4)


def test_a_sampler_that_ignores_the_mask_gives_no_reply(tiny):
    reply = GrowingReply(bound_request(), make_sampler(tiny())._rules)
    reply.append(70, 0.0, 0)
    with pytest.raises(ValueError, match="could not be held to its schema"):
        reply.result()
