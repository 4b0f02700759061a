"""What every sampler must do for the gateway's clients."""

import asyncio
from dataclasses import replace

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from agentic_rl.samplers.reply import HandedOverError
from tests.support.requests import PROMPT, request


async def check_listener(sampler):
    heard = {}

    def listener(place, id):
        assert place <= len(heard)
        assert heard.setdefault(place, id) == id

    asked = replace(request(tokens=300, presence_penalty=0.5), listener=listener, alternatives=2)
    reply = asyncio.create_task(sampler.sample(asked))
    while not (heard or reply.done()):
        await asyncio.sleep(0)
    await sampler.pause()
    await sampler.hand_over(1)
    with pytest.raises(HandedOverError) as moved:
        await reply
    assert moved.value.request.begun.ids == list(heard.values())
    await sampler.wake()
    sample = await sampler.sample(moved.value.request)
    assert (sample.ids, len(sample.alternatives)) == (list(heard.values()), 300)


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
