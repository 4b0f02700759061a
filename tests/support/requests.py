"""Requests for samplers."""

import random

from agentic_rl.core.sampling import SampleRequest, SamplingSettings
from tests.support import schemas

PROMPT = list(range(3, 40))


def request(prompt=PROMPT, seed=0, tokens=10, **settings):
    settings = {"min_new_tokens": tokens, "temperature": 0.7} | settings
    return SampleRequest(list(prompt), SamplingSettings(tokens, **settings), seed)


def mixed_requests(count=30):
    rng = random.Random(0)
    prompts = [
        PROMPT[: rng.randint(1, 37)] + [rng.randint(3, 5)] * rng.randint(0, 9) for _ in range(count)
    ]
    return [request(prompt, seed, rng.randint(1, 12)) for seed, prompt in enumerate(prompts)]


def bound_request(begun="", schema=schemas.SCHEMA, tokens=50, **keys):
    """A request whose reply must fit the schema, after the text that it has `begun` with."""
    constraint = schemas.constraint(schema, begun)
    return request(tokens=tokens, min_new_tokens=0, constraint=constraint, **keys)
