"""Short requests that check the samplers' weights after a sync or a sleep."""

import asyncio
from dataclasses import replace

from agentic_rl.batching.rows import to_batch
from agentic_rl.cluster.router import Router
from agentic_rl.core.batch import Batch
from agentic_rl.core.episode import Episode, Turn
from agentic_rl.core.loop import Placement
from agentic_rl.core.sampling import Sample, SampleRequest, SamplingSettings
from agentic_rl.errors import UserError
from agentic_rl.runtime.seeds import derive_seed

_SAMPLES = 8
_PROMPT = list(range(8)) * 17  # fills one block of an engine's cache, so a stale one shows
_SETTINGS = SamplingSettings(max_new_tokens=4, min_new_tokens=4)
# One request on an empty cache repeats but for the order of a sum. A broken model is off by nats.
MAX_SLEEP_DRIFT = 0.05


async def probe(samplers: Router, context_tokens: int, version: int) -> Batch:
    """A few replies, from every replica."""
    prompt, engines = _prompt(context_tokens), len(samplers.replicas.actors)
    requests = (
        SampleRequest(prompt, _SETTINGS, derive_seed("probe", version, n), n, urgent=True)
        for n in range(max(_SAMPLES, engines))
    )
    samples = await asyncio.gather(*(samplers.sample_on(r.group % engines, r) for r in requests))
    turns = [Turn.of(sample, None, prompt, _SETTINGS, message={}) for sample in samples]
    return to_batch([Episode(task={}, group=0, turns=turns, reward=0.0)])


async def sleep_drift(placement: Placement, samplers: Router, context_tokens: int) -> float:
    """How far a log-prob moves over a sleep and a sync that change nothing. Call it first."""
    before = await _greedy_replies(samplers, context_tokens)
    async with placement.training():
        pass
    await placement.publish(version=0)
    return max(map(_drift, before, await _greedy_replies(samplers, context_tokens)))


async def require_sound_sleep(placement: Placement, samplers: Router, context_tokens: int) -> None:
    if (drift := await sleep_drift(placement, samplers, context_tokens)) > MAX_SLEEP_DRIFT:
        raise UserError(
            f"rollout.sleep_level: on this device, level 2 moves a log-prob by {drift:.3g} with "
            "the same weights; use level 1"
        )


async def _greedy_replies(samplers: Router, context_tokens: int) -> list[Sample]:
    """One from each replica."""
    prompt, greedy = _prompt(context_tokens), replace(_SETTINGS, temperature=0)
    requests = (SampleRequest(prompt, greedy, 0, n) for n in range(len(samplers.replicas.actors)))
    return await asyncio.gather(*(samplers.sample_on(r.group, r) for r in requests))


def _drift(first: Sample, second: Sample) -> float:
    """Returns the largest difference in log-prob, up to the first token that differs.

    Rounding can break a tie either way.
    """
    same = [a == b for a, b in zip(first.ids, second.ids, strict=True)]
    length = [*same, False].index(False) + 1
    return max(abs(a - b) for a, b in zip(first.logprobs[:length], second.logprobs, strict=False))


def _prompt(context_tokens: int) -> list[int]:
    return _PROMPT[: max(1, context_tokens - _SETTINGS.max_new_tokens)]
