"""What every sampler must do for the gateway's clients."""

import asyncio
from dataclasses import replace

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from agentic_rl.samplers.reply import HandedOverError
from tests.support.requests import PROMPT, request


async def until_in_time(scenario):
    """Its result. It gives None if an engine, which never waits for a test, was done too soon."""
    for _ in range(20):
        if (result := await scenario()) is not None:
            return result
    raise AssertionError("no reply was ever interrupted")


async def check_listener(sampler):
    heard, loop = {}, asyncio.get_running_loop()

    async def interrupted():
        heard.clear()
        has_begun = asyncio.Event()

        def listener(place, token):
            assert place <= len(heard)
            assert heard.setdefault(place, token) == token
            loop.call_soon_threadsafe(has_begun.set)

        asked = request(tokens=300, presence_penalty=0.5)
        asked = replace(asked, listener=listener, alternatives=2)
        reply = asyncio.create_task(sampler.sample(asked))
        reply.add_done_callback(lambda _: has_begun.set())
        await has_begun.wait()
        await sampler.pause()
        await sampler.hand_over(1)
        try:
            await reply
        except HandedOverError as error:
            return error.request
        finally:
            await sampler.wake()

    moved = await until_in_time(interrupted)
    assert moved.begun.ids == [token.id for token in heard.values()]
    sample = await sampler.sample(moved)
    tokens = [(*each, sample.version) for each in zip(sample.ids, sample.logprobs, strict=True)]
    assert (tokens, len(sample.alternatives)) == (list(heard.values()), 300)


async def check_settings(sampler, model):
    greedy = request(tokens=12, min_new_tokens=0, temperature=0)
    penalized = replace(greedy, settings=replace(greedy.settings, repetition_penalty=3.0))
    asked = [greedy, replace(penalized, alternatives=3), replace(greedy, alternatives=1)]
    plain, sample, _ = await asyncio.gather(*map(sampler.sample, asked))
    assert (plain.alternatives, plain.ids != sample.ids) == ((), True)
    ids = torch.tensor([PROMPT + sample.ids])
    logits = model(ids).logits[0, len(PROMPT) - 1 : -1].detach()
    for at, (row, likeliest) in enumerate(zip(logits, sample.alternatives, strict=True)):
        best = row.log_softmax(0).topk(3)
        assert [id for id, _ in likeliest] == best.indices.tolist()
        assert [p for _, p in likeliest] == pytest.approx(best.values.tolist(), abs=1e-4)
        assert sample.logprobs[at] == pytest.approx(
            float(row.log_softmax(0)[sample.ids[at]]), abs=1e-4
        )
        seen = ids[:, : len(PROMPT) + at]
        assert RepetitionPenaltyLogitsProcessor(3.0)(seen, row[None]).argmax() == sample.ids[at]
    stopping = replace(penalized.settings, stop_ids=(sample.ids[3],))
    stopped = await sampler.sample(replace(greedy, settings=stopping))
    end = sample.ids.index(sample.ids[3]) + 1
    assert (stopped.ids, stopped.finish_reason) == (sample.ids[:end], "stop")
