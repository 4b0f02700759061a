import asyncio

import pytest
import torch
from transformers import AutoTokenizer

from agentic_rl.samplers.embedded.backend import Embedded
from tests.support import client_options, reference
from tests.support.local import load_weights, make_sampler
from tests.support.requests import PROMPT, mixed_requests, request
from tests.support.tiny import FAMILIES, VOCABULARY, save_model


def sample_all(sampler, requests):
    async def staggered(index, request):
        await asyncio.sleep(0.004 * (index % 5))
        return await sampler.sample(request)

    async def run():
        return await asyncio.gather(*(staggered(*pair) for pair in enumerate(requests)))

    return asyncio.run(run())


CRAMPED = {"context_tokens": 60, "cache_tokens": 70, "step_tokens": 7, "max_running": 3}


@pytest.mark.parametrize("limits", [{}, CRAMPED], ids=["roomy", "evicting"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_equal_plain_transformers(tiny, family, limits):
    requests = mixed_requests()
    samples = sample_all(make_sampler(tiny(family), **limits), requests)
    model = reference.load(tiny(family))
    for asked, sample in zip(requests, samples, strict=True):
        assert len(sample.ids) == asked.settings.max_new_tokens
        expected, _ = reference.score(model, asked.prompt_ids, sample.ids, 0.7)
        assert sample.logprobs == pytest.approx(expected.tolist(), abs=2e-5)


def test_tokens_depend_on_the_seed_and_not_on_batch_mates(tiny):
    requests = mixed_requests()
    together = sample_all(make_sampler(tiny()), requests)
    alone = sample_all(make_sampler(tiny(), max_running=1), requests)
    assert [sample.ids for sample in together] == [sample.ids for sample in alone]
    siblings = sample_all(make_sampler(tiny()), [request(seed=seed) for seed in range(8)])
    assert len({tuple(sample.ids) for sample in siblings}) == 8


def test_greedy_equals_generate_and_reports_untempered_logprobs(tiny):
    [sample] = sample_all(make_sampler(tiny("qwen2")), [request(temperature=0)])
    model = reference.load(tiny("qwen2"))
    generated = model.generate(torch.tensor([PROMPT]), max_new_tokens=10, min_new_tokens=10)
    assert sample.ids == generated[0, len(PROMPT) :].tolist()
    expected, _ = reference.score(model, PROMPT, sample.ids, 1.0)
    assert sample.logprobs == pytest.approx(expected.tolist(), abs=2e-5)


def test_prefixes_are_computed_once_and_kept_across_turns(tiny):
    sampler = make_sampler(tiny())
    samples = sample_all(sampler, [request(seed=seed) for seed in range(8)])
    distinct = {tuple(sample.ids[:n]) for sample in samples for n in range(1, 10)}
    assert sampler.computed_tokens == len(PROMPT) + len(distinct)
    sampler._decoder.computed_tokens = 0
    sample_all(sampler, [request([*PROMPT, *samples[0].ids, 7, 8], tokens=1)])
    assert sampler.computed_tokens == 3  # the last sampled token, and the two new ones


def test_without_sharing_every_token_is_computed_and_the_replies_are_the_same(tiny):
    requests = [request(seed=seed) for seed in range(8)]
    apart = sample_all(sampler := make_sampler(tiny(), share_prefixes=False), requests)
    assert sampler.computed_tokens == 8 * (len(PROMPT) + 9)
    assert [s.ids for s in apart] == [s.ids for s in sample_all(make_sampler(tiny()), requests)]


def test_a_short_request_joins_and_overtakes_a_long_one(tiny):
    async def scenario(sampler):
        long = asyncio.create_task(sampler.sample(request(tokens=1500)))
        while sampler.computed_tokens < len(PROMPT) + 3:
            await asyncio.sleep(0)
        await sampler.sample(request([9, 9], tokens=2))
        assert not long.done()
        long.cancel()
        await sampler.sleep()
        assert sampler.computed_tokens < 1500

    asyncio.run(scenario(make_sampler(tiny())))


def test_what_ends_a_reply(tiny, tmp_path):
    [free] = sample_all(make_sampler(tiny()), [request()])
    assert free.finish_reason == "length"

    [clamped] = sample_all(make_sampler(tiny(), context_tokens=len(PROMPT) + 4), [request()])
    assert (clamped.ids, clamped.finish_reason) == (free.ids[:4], "length")

    sampler = make_sampler(save_model(tmp_path, eos_token_id=[2, free.ids[3]]))
    ended, held_open = sample_all(sampler, [request(min_new_tokens=0), request()])
    assert (ended.ids, ended.finish_reason) == (free.ids[:4], "stop")
    assert len(held_open.ids) == 10
    assert free.ids[3] not in held_open.ids


def test_a_stop_string_may_span_tokens(tiny):
    sampler, decode = make_sampler(tiny()), AutoTokenizer.from_pretrained(tiny()).decode
    [free] = sample_all(sampler, [request(tokens=40, min_new_tokens=0)])
    end = next(
        n
        for n in range(4, 40)
        if all(decode([i]).isascii() and decode([i]) for i in free.ids[n - 2 : n])
    )
    stop = (decode(free.ids[end - 2 : end]),)
    [stopped] = sample_all(sampler, [request(tokens=40, min_new_tokens=0, stop=stop)])
    assert (stopped.ids, stopped.finish_reason) == (free.ids[:end], "stop")


@pytest.mark.parametrize("prompt", [[], [VOCABULARY], [-1], [5] * 2048])
def test_a_bad_prompt_is_refused(tiny, prompt):
    with pytest.raises(ValueError, match="prompt"):
        sample_all(make_sampler(tiny()), [request(prompt)])


def test_new_weights_replace_cached_prefixes_and_waiting_requests_see_them(tiny):
    new = reference.load(tiny(seed=1))

    async def scenario(sampler):
        await sampler.sample(request())
        with pytest.raises(RuntimeError, match="asleep"):
            await load_weights(sampler, new.named_parameters(), 1)
        await sampler.sleep()
        waiting = asyncio.create_task(sampler.sample(request()))
        await asyncio.sleep(0.05)
        await load_weights(sampler, new.requires_grad_(False).named_parameters(), 1)
        await sampler.wake()
        return await waiting

    sample = asyncio.run(scenario(make_sampler(tiny())))
    assert sample.version == 1
    expected, _ = reference.score(new, PROMPT, sample.ids, 0.7)
    assert sample.logprobs == pytest.approx(expected.tolist(), abs=2e-5)


def test_a_reply_goes_on_across_an_update_and_records_which_weights_chose_what(tiny):
    models = [reference.load(tiny(seed=seed)).requires_grad_(False) for seed in (0, 1)]

    async def scenario(sampler):
        reply = asyncio.create_task(sampler.sample(request(tokens=200)))
        while sampler.computed_tokens < len(PROMPT) + 3:
            await asyncio.sleep(0)
        await sampler.sleep()
        await load_weights(sampler, models[1].named_parameters(), 7)
        await sampler.wake()
        return await reply

    sample = asyncio.run(scenario(make_sampler(tiny())))
    [(first, version)] = sample.version_changes
    assert (sample.version, version) == (0, 7)
    old, new = (reference.score(model, PROMPT, sample.ids, 0.7)[0].tolist() for model in models)
    assert sample.logprobs == pytest.approx(old[:first] + new[first:], abs=5e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_deep_sleep_frees_the_weights_and_an_update_brings_them_back(tiny, family):
    settings = make_sampler(tiny(family))._settings
    sampler = asyncio.run(Embedded(settings).open(tiny(family)))
    weights = [(name, tensor.clone()) for name, tensor in sampler._decoder.parameters()]

    async def scenario():
        before = await sampler.sample(request())
        await sampler.sleep()
        assert not any(p.untyped_storage().nbytes() for p in sampler._decoder.model.parameters())
        with pytest.raises(RuntimeError, match="cannot wake"):
            await sampler.wake()
        await load_weights(sampler, weights, 0)
        await sampler.wake()
        assert await sampler.sample(request()) == before

    asyncio.run(scenario())


def test_an_incomplete_update_keeps_the_sampler_asleep(tiny):
    weights = list(reference.load(tiny()).requires_grad_(False).named_parameters())

    async def scenario(sampler):
        await sampler.sleep()
        with pytest.raises(ValueError, match=r"no place for stray"):
            await load_weights(sampler, [("stray", torch.ones(1))], 1)
        with pytest.raises(ValueError, match=r"no new value for model\.norm\.weight"):
            await load_weights(sampler, weights[:-1], 1)
        with pytest.raises(RuntimeError, match="did not finish"):
            await sampler.wake()

    asyncio.run(scenario(make_sampler(tiny())))


def test_diverged_weights_fail_every_request_instead_of_hanging(tiny):
    weights = [(n, p.detach() * torch.nan) for n, p in reference.load(tiny()).named_parameters()]

    async def scenario(sampler):
        await sampler.sleep()
        await load_weights(sampler, weights, 1)
        await sampler.wake()
        calls = [sampler.sample(request(min_p=0.1)), sampler.sample(request(temperature=0))]
        return await asyncio.gather(*calls, return_exceptions=True)

    errors = asyncio.run(scenario(make_sampler(tiny())))
    assert [type(error) for error in errors] == [FloatingPointError] * 2


@pytest.mark.parametrize("sleeps", [False, True])
@pytest.mark.parametrize("keys", [{}, {"frequency_penalty": 1.0}])
def test_a_reply_that_is_handed_over_goes_on_as_it_would_have(tiny, sleeps, keys):
    first, second = make_sampler(tiny()), make_sampler(tiny())
    asked = [request(seed=seed, tokens=200, **keys) for seed in range(3)]

    async def scenario():
        replies = [asyncio.create_task(first.sample(each)) for each in asked]
        while first.computed_tokens < len(PROMPT) + 9:
            await asyncio.sleep(0)
        await (first.sleep() if sleeps else asyncio.sleep(0))
        await first.hand_over(2)
        await first.wake()
        kept, *moved = await asyncio.gather(*replies, return_exceptions=True)
        assert [bool(error.request.begun) for error in moved] == [not keys] * 2
        return [kept, *[await second.sample(error.request) for error in moved]]

    for found, whole in zip(asyncio.run(scenario()), sample_all(second, asked), strict=True):
        assert (found.ids, found.finish_reason) == (whole.ids, whole.finish_reason)
        assert found.logprobs == pytest.approx(whole.logprobs, abs=1e-4)


def test_a_listener_follows_a_reply_through_a_pause_and_a_hand_over(tiny):
    asyncio.run(client_options.check_listener(make_sampler(tiny())))


def test_alternatives_a_repetition_penalty_and_stop_ids(tiny):
    asyncio.run(client_options.check_settings(make_sampler(tiny()), reference.load(tiny())))
