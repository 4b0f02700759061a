"""Real vLLM on our CPU platform. An engine is slow to start, so the tests share one."""

import asyncio
import json
import os
from unittest import mock

import pytest
import torch
from transformers import AutoTokenizer

from agentic_rl.batching.rows import to_batch
from agentic_rl.core.episode import Turn
from agentic_rl.core.sampling import Sample
from agentic_rl.samplers.backend import open_sampler
from agentic_rl.samplers.reply import HandedOverError
from tests.support import client_options, reference, schemas
from tests.support.client_options import until_in_time
from tests.support.episodes import episode
from tests.support.local import load_weights, make_trainer, sampler_settings
from tests.support.requests import PROMPT, bound_request, mixed_requests, request
from tests.support.tiny import VOCABULARY

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("needs_vllm")]

CONTEXT = 600


@pytest.fixture(scope="module")
def run():
    loop = asyncio.new_event_loop()
    yield loop.run_until_complete
    loop.close()


@pytest.fixture(scope="module")
def models(tiny):
    return [reference.load(tiny("qwen2", seed)) for seed in range(2)]


@pytest.fixture(scope="module")
def engine(tiny, run):
    with mock.patch.dict(os.environ):
        sampler = run(open_sampler(tiny("qwen2"), sampler_settings(CONTEXT, backend="vllm")))
        yield sampler
        run(sampler.close())


@pytest.fixture
def sampler(engine, models, run):
    run(update(engine, models[0], version=0))
    return engine


async def update(sampler, model, version, stop="pause"):
    await getattr(sampler, stop)()
    await load_weights(sampler, model.named_parameters(), version)
    await sampler.wake()


async def sample_all(sampler, requests):
    return await asyncio.gather(*map(sampler.sample, requests))


def gap(model, asked, sample):
    temperature = asked.settings.temperature or 1.0
    expected, _ = reference.score(model, asked.prompt_ids, sample.ids, temperature)
    return (torch.tensor(sample.logprobs) - expected).abs().max()


def test_logprobs_are_tempered_and_ignore_every_filter(sampler, models, run):
    filters = [
        {"temperature": 0},
        {"temperature": 1.6, "top_k": 3},
        {"top_p": 0.5},
        {"min_p": 0.3},
        {"temperature": 0.3, "presence_penalty": 2.0, "frequency_penalty": 1.0},
    ]
    requests = mixed_requests() + [request(**settings) for settings in filters]
    for asked, sample in zip(requests, run(sample_all(sampler, requests)), strict=True):
        assert len(sample.ids) == asked.settings.max_new_tokens
        assert gap(models[0], asked, sample) < 1e-4


def test_more_prompt_tokens_than_one_pass_takes(sampler, models, run):
    requests = [request([5 + n] * 550, n, tokens=2) for n in range(24)]
    for asked, sample in zip(requests, run(sample_all(sampler, requests)), strict=True):
        assert gap(models[0], asked, sample) < 1e-4


def test_draws_follow_the_tempered_distribution(sampler, models, run):
    requests = [request([5], seed, 1, temperature=0.5, min_new_tokens=0) for seed in range(600)]
    drawn = torch.tensor([sample.logprobs[0] for sample in run(sample_all(sampler, requests))])
    _, entropy = reference.score(models[0], [5], [0], 0.5)
    assert abs(drawn.mean() + entropy.item()) < 4 * drawn.std() / len(drawn) ** 0.5


def test_tokens_depend_on_the_seed_and_not_on_batch_mates(sampler, models, run):
    requests = [request(seed=seed) for seed in range(8)]
    together = [tuple(sample.ids) for sample in run(sample_all(sampler, requests))]
    assert together == [tuple(run(sampler.sample(asked)).ids) for asked in requests]
    assert len(set(together)) == 8
    generated = models[0].generate(torch.tensor([PROMPT]), max_new_tokens=10, min_new_tokens=10)
    for greedy in (request(temperature=0), request(top_p=0), request(top_k=1)):
        assert run(sampler.sample(greedy)).ids == generated[0, len(PROMPT) :].tolist()


def test_what_ends_a_reply(sampler, tiny, run):
    full = run(sampler.sample(request([5] * (CONTEXT - 3))))
    assert (len(full.ids), full.finish_reason) == (3, "length")

    long = [request(seed=n, tokens=60, temperature=3.0, min_new_tokens=0) for n in range(40)]
    samples = run(sample_all(sampler, long))
    assert {(s.finish_reason, s.ids[-1] == 2) for s in samples} == {
        ("stop", True),
        ("length", False),
    }

    seed, free = next((n, s) for n, s in enumerate(samples) if s.finish_reason == "length")
    decode = AutoTokenizer.from_pretrained(tiny()).decode
    is_plain = [decode([i]).isascii() and decode([i]) for i in free.ids]
    end = next(n for n in range(4, 60) if all(is_plain[n - 2 : n]))
    stop = (decode(free.ids[end - 2 : end]),)
    asked = request(seed=seed, tokens=60, temperature=3.0, min_new_tokens=0, stop=stop)
    stopped = run(sampler.sample(asked))
    assert (stopped.ids, stopped.finish_reason) == (free.ids[:end], "stop")


@pytest.mark.parametrize("asked", [request([]), request([VOCABULARY]), request(temperature=1e-3)])
def test_a_bad_request_is_refused(sampler, run, asked):
    with pytest.raises(ValueError, match=r"prompt|temperature"):
        run(sampler.sample(asked))


def test_a_cancelled_request_leaves_the_engine(sampler, run):
    async def scenario():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(sampler.sample(request(tokens=500)), 0.05)
        assert await sampler._engine.reset_prefix_cache()  # refused while any request runs

    run(scenario())


@pytest.mark.parametrize(("stop", "level"), [("pause", None), ("sleep", 1), ("sleep", 2)])
def test_an_update_replaces_weights_and_cached_prefixes(sampler, models, run, stop, level):
    sampler._sleep_level = level
    for version in (1, 2, 3):
        run(update(sampler, models[version % 2], version, stop))
        sampler.reused_tokens = 0
        for reused in (0, 32):
            sample = run(sampler.sample(request()))
            assert (sample.version, sampler.reused_tokens) == (version, reused)
            assert gap(models[version % 2], request(), sample) < 1e-4


def test_without_the_cache_reset_the_logprobs_would_be_wrong(sampler, models, run):
    run(sampler.sample(request()))
    with mock.patch.object(sampler._engine, "reset_prefix_cache", mock.AsyncMock()) as reset:
        run(update(sampler, models[1], 1))
        assert gap(models[1], request(), run(sampler.sample(request()))) > 0.1
        reset.return_value = False
        with pytest.raises(RuntimeError, match="did not clear"):
            run(update(sampler, models[1], 2))


def test_only_level_1_can_wake_without_an_update(sampler, models, run):
    sampler._sleep_level = 1
    run(sampler.sleep())
    run(sampler.wake())
    assert gap(models[0], request(), run(sampler.sample(request()))) < 1e-4
    sampler._sleep_level = 2
    run(sampler.sleep())
    with pytest.raises(RuntimeError, match="cannot wake"):
        run(sampler.wake())

    sampler._version = 0  # past that guard, the platform shows what a device would have lost
    run(sampler.wake())
    with pytest.raises(FloatingPointError):
        run(sampler.sample(request()))


def test_a_missing_part_of_a_fused_tensor_is_noticed(sampler, models, run):
    weights = [(n, p) for n, p in models[1].named_parameters() if "1.self_attn.k_proj.b" not in n]
    run(sampler.pause())
    with pytest.raises(ValueError, match=r"for model\.layers\.1\.self_attn\.qkv_proj\.bias$"):
        run(load_weights(sampler, weights, 1))
    with pytest.raises(RuntimeError, match="cannot wake"):
        run(sampler.wake())


def test_replies_wait_through_a_staged_wake_and_record_each_tokens_version(sampler, models, run):
    sampler._sleep_level = 2

    async def scenario():
        await update(sampler, models[0], 0)
        under_way = asyncio.create_task(sampler.sample(request(tokens=500)))
        await sampler.sample(request(tokens=3))
        at_the_gate = asyncio.create_task(sampler.sample(request()))
        await asyncio.sleep(0)
        await sampler.sleep()
        late = asyncio.create_task(sampler.sample(request()))
        await load_weights(sampler, models[1].named_parameters(), 7)
        await asyncio.sleep(0.2)
        assert not sampler._engine.output_processor.has_unfinished_requests()
        assert not late.done()
        await sampler.wake()
        samples = await asyncio.gather(under_way, at_the_gate, late)
        was_early = not samples[1].version_changes and samples[1].version == 0
        return samples if samples[0].version_changes and not was_early else None

    spanning, *others = run(until_in_time(scenario))
    [(first, version)] = spanning.version_changes
    assert (spanning.version, version, len(spanning.ids)) == (0, 7, 500)
    old, new = (reference.score(model, PROMPT, spanning.ids, 0.7)[0].tolist() for model in models)
    assert spanning.logprobs == pytest.approx(old[:first] + new[first:], abs=1e-4)
    assert [
        (len(s.ids), s.version_changes[-1][1] if s.version_changes else s.version) for s in others
    ] == [(10, 7)] * 2


def test_a_trace_shows_the_workers_operators(sampler, run, tmp_path):
    run(sampler.trace(tmp_path))
    run(sampler.sample(request()))
    run(sampler.trace(None))
    [trace] = tmp_path.glob("sampler.*.json")
    assert "aten::linear" in trace.read_text()


def test_a_schema_masks_the_logprobs_through_a_chunked_prefill(sampler, models, run):
    asked = [("", bound_request(prompt=[5 + n] * 540, seed=n)) for n in range(24)]
    asked += [('{"a": "t', bound_request('{"a": "t', temperature=0)), (None, request())]

    async def scenario():
        requests = [bound_request(schema=schemas.DEAD_END), *(each for _, each in asked)]
        return await asyncio.gather(*map(sampler.sample, requests), return_exceptions=True)

    error, *samples = run(scenario())
    assert "could not be held to its schema" in str(error)
    for (begun, each), sample in zip(asked, samples, strict=True):
        assert begun is None or begun + schemas.spelled(sample.ids) in schemas.ANSWERS
        expected = schemas.logprobs(models[0], each, sample, begun)
        assert sample.logprobs == pytest.approx(expected, abs=1e-4)


def test_a_reply_keeps_its_place_in_its_schema_across_an_update(sampler, models, run, tiny):
    keys = "abcdefghijklmnop"
    asked = bound_request('{"a": "t', schemas.schema_of(keys), tokens=500)

    async def scenario():
        await update(sampler, models[0], 0)
        under_way = asyncio.create_task(sampler.sample(asked))
        await sampler.sample(request(tokens=5))
        await update(sampler, models[1], 7)
        return sample if (sample := await under_way).version_changes else None

    sample = run(until_in_time(scenario))
    [(first, _)] = sample.version_changes
    assert list(json.loads('{"a": "t' + schemas.spelled(sample.ids))) == list(keys)
    batch = to_batch([episode(Turn.of(sample, None, PROMPT, asked.settings, {}))])
    old, new = (make_trainer(tiny("qwen2", n)).score(batch).outputs.logprobs for n in range(2))
    assert sample.logprobs == pytest.approx(old[:first].tolist() + new[first:].tolist(), abs=1e-4)


def test_a_reply_that_is_handed_over_goes_on_as_it_would_have(sampler, run):
    asked = [request(seed=seed, tokens=120) for seed in range(3)]

    async def scenario():
        replies = [asyncio.create_task(sampler.sample(each)) for each in asked]
        await sampler.sample(request(tokens=3))
        await sampler.hand_over(1)
        await asyncio.wait(replies[2:])
        await sampler.pause()
        await sampler.hand_over(1)
        await asyncio.wait(replies[1:])
        was_paused = not replies[0].done()
        await sampler.wake()
        kept, *left = await asyncio.gather(*replies, return_exceptions=True)
        assert all(isinstance(each, Sample | HandedOverError) for each in (kept, *left))
        moved = [each.request for each in left if isinstance(each, HandedOverError)]
        if not was_paused or len(moved) < 2:
            return None
        assert all(0 < len(each.begun.ids) < 120 for each in moved)
        return [kept, *await sample_all(sampler, moved)]

    samples = run(until_in_time(scenario))
    for found, whole in zip(samples, run(sample_all(sampler, asked)), strict=True):
        assert found.ids == whole.ids
        assert found.logprobs == pytest.approx(whole.logprobs, abs=1e-4)


def test_a_listener_follows_a_reply_through_a_pause_and_a_hand_over(sampler, run):
    run(client_options.check_listener(sampler))


def test_alternatives_a_repetition_penalty_and_stop_ids(sampler, models, run):
    run(client_options.check_settings(sampler, models[0]))
