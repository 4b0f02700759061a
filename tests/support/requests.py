"""Requests for samplers."""

import random

from agentic_rl.core.sampling import SampleRequest, SamplingSettings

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
