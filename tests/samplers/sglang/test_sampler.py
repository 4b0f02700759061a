"""Real SGLang on a CPU. An engine is slow to start, so the tests share one."""

import asyncio
import os
from dataclasses import replace
from unittest import mock

import psutil
import pytest
import torch

from agentic_rl.core.sampling import Image
from agentic_rl.errors import UserError
from agentic_rl.samplers.backend import open_sampler
from agentic_rl.weights.transports import BucketMeta
from tests.samplers.vllm import test_sampler as on_vllm
from tests.samplers.vllm.test_sampler import CONTEXT, gap, sample_all, update
from tests.support import reference
from tests.support.client_options import until_in_time
from tests.support.local import load_weights, sampler_settings
from tests.support.requests import PROMPT, request

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("needs_sglang")]

run, models, sampler = on_vllm.run, on_vllm.models, on_vllm.sampler
# vLLM's own tests, as far as they do not reach into its engine.
for name in """
    logprobs_are_tempered_and_ignore_every_filter
    more_prompt_tokens_than_one_pass_takes
    draws_follow_the_tempered_distribution
    tokens_depend_on_the_seed_and_not_on_batch_mates
    what_ends_a_reply
    a_reply_that_is_handed_over_goes_on_as_it_would_have
    only_level_1_can_wake_without_an_update
    a_missing_part_of_a_fused_tensor_is_noticed
    a_trace_shows_the_workers_operators
    a_schema_masks_the_logprobs_through_a_chunked_prefill
    a_reply_keeps_its_place_in_its_schema_across_an_update
    a_listener_follows_a_reply_through_a_pause_and_a_hand_over
    alternatives_a_repetition_penalty_and_stop_ids
""".split():  # noqa: SIM905
    globals()[f"test_{name}"] = getattr(on_vllm, f"test_{name}")


@pytest.fixture(scope="module")
def network_log(tmp_path_factory):
    return tmp_path_factory.mktemp("network") / "log"


@pytest.fixture(scope="module")
def engine(tiny, run, network_log):
    options = {"chunked_prefill_size": 2048, "max_running_requests": 32}
    settings = sampler_settings(CONTEXT, backend="sglang", engine_options=options)
    # SGLang's own switch: now and then it takes requests out of a batch, as if memory were short.
    retracts = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "17"}
    with mock.patch.dict(os.environ, retracts, NETWORK_LOG=str(network_log), OMP_NUM_THREADS="1"):
        del os.environ["GLOO_SOCKET_IFNAME"]
        sampler = run(open_sampler(tiny("qwen2"), settings))
    yield sampler
    family = processes(sampler)
    run(sampler.close())
    assert not sampler.is_dead
    assert [p for p in family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE] == []


def processes(sampler):
    server = psutil.Process(sampler._engine._process.pid)
    return [server, *server.children(recursive=True)]


def test_it_looks_up_no_route_and_listens_only_on_loopback(sampler, run, network_log):
    run(sampler.sample(request()))
    lines = network_log.read_text().splitlines()
    assert sum("watching" in line for line in lines) >= 2
    assert [line for line in lines if line.startswith("outside")] == []
    sockets = [c for process in processes(sampler) for c in process.net_connections()]
    assert {c.laddr.ip for c in sockets} == {"127.0.0.1"}


def test_penalties_count_the_whole_reply_and_no_pause_changes_a_token(sampler, models, run):
    settings = {"presence_penalty": 0.5, "frequency_penalty": 0.3, "temperature": 0}
    penalized = request(tokens=100, **settings)
    requests = [penalized, *(request([n] * 9, n, 100, presence_penalty=1) for n in range(5, 8))]

    async def scenario():
        await update(sampler, models[0], 0)
        under_way = asyncio.create_task(sample_all(sampler, requests))
        await sampler.sample(request(tokens=5))
        await update(sampler, models[0], 1)
        samples = await under_way
        return samples if any(sample.version_changes for sample in samples) else None

    paused = run(until_in_time(scenario))
    assert [s.ids for s in paused] == [s.ids for s in run(sample_all(sampler, requests))]
    assert max(map(gap, [models[0]] * 4, requests, paused)) < 1e-4
    ids = torch.tensor(paused[0].ids)
    logits = models[0](torch.tensor([PROMPT + paused[0].ids])).logits[0, len(PROMPT) - 1 : -1]
    drawn = torch.nn.functional.one_hot(ids, logits.shape[1])
    counts = drawn.cumsum(0) - drawn
    scores = (logits - 0.5 * (counts > 0) - 0.3 * counts).index_fill(1, torch.tensor(2), -torch.inf)
    assert scores.argmax(1).equal(ids)


def test_one_request_can_be_aborted_and_is_sent_again(sampler, models, run):
    asked = [request(seed=seed, tokens=100) for seed in range(2)]

    async def scenario():
        under_way = asyncio.create_task(sample_all(sampler, asked))
        await sampler.sample(request(tokens=3))
        first, other = sampler._in_engine
        await sampler._abort([first])
        assert first not in sampler._in_engine
        assert other in sampler._in_engine
        return await under_way

    samples = run(scenario())
    assert [len(sample.ids) for sample in samples] == [100, 100]
    assert max(map(gap, [models[0]] * 2, asked, samples)) < 1e-4
    assert sampler.max_running == 32


def test_a_request_with_an_image_is_refused(sampler, run):
    with pytest.raises(UserError, match="takes no images"):
        run(sampler.sample(replace(request(), images=(Image(b"", "{}"),))))


def test_a_cancelled_request_leaves_the_engine(sampler, run):
    async def scenario():
        long = asyncio.create_task(sampler.sample(request(tokens=550)))
        await sampler.sample(request(tokens=3))
        long.cancel()
        await sampler.sample(request(tokens=30))
        await sampler.sample(request(tokens=30))
        assert await sampler._on_ranks("is_idle") == [True]

    run(scenario())


@pytest.mark.parametrize(("stop", "level"), [("pause", None), ("sleep", 1), ("sleep", 2)])
def test_an_update_replaces_weights_and_cached_prefixes(sampler, models, run, stop, level):
    sampler._sleep_level = level
    for version in (1, 2, 3):
        run(update(sampler, models[version % 2], version, stop))
        sampler.reused_tokens = 0
        for reused in (0, len(PROMPT) - 1):
            sample = run(sampler.sample(request()))
            assert (sample.version, sampler.reused_tokens) == (version, reused)
            assert gap(models[version % 2], request(), sample) < 1e-4


def test_without_the_cache_reset_the_logprobs_would_be_wrong(sampler, models, run):
    run(sampler.sample(request()))
    with mock.patch.object(sampler, "_clear_cache", mock.AsyncMock()) as reset:
        run(update(sampler, models[1], 1))
        assert gap(models[1], request(), run(sampler.sample(request()))) > 0.1
        reset.return_value = False
        with pytest.raises(RuntimeError, match="did not clear"):
            run(update(sampler, models[1], 2))


def test_a_ranks_error_reaches_the_caller(sampler, run):
    with pytest.raises(RuntimeError, match=r"(?s)a rank failed in load_bucket.*AttributeError"):
        run(sampler.load([BucketMeta({"a": torch.Size([1])}, torch.float32)]))


def test_replies_wait_through_a_staged_wake_and_record_each_tokens_version(sampler, models, run):
    sampler._sleep_level = 2

    async def scenario():
        await update(sampler, models[0], 0)
        # With a stop string its tokens are streamed. The rest fill the queue.
        under_way = asyncio.create_task(sampler.sample(request(tokens=150, stop=("never",))))
        await sampler.sample(request(tokens=3))
        queued = asyncio.create_task(sample_all(sampler, [request()] * 40))
        await asyncio.sleep(0.001)
        await sampler.sleep()
        late = asyncio.create_task(sampler.sample(request()))
        await load_weights(sampler, models[1].named_parameters(), 7)
        await asyncio.sleep(0.2)
        assert not late.done()
        await sampler.wake()
        samples = await asyncio.gather(under_way, late, queued)
        return samples if samples[0].version_changes else None

    spanning, late, queued = run(until_in_time(scenario))
    [(first, version)] = spanning.version_changes
    assert (spanning.version, version, len(spanning.ids), late.version) == (0, 7, 150, 7)
    old, new = (reference.score(model, PROMPT, spanning.ids, 0.7)[0].tolist() for model in models)
    assert spanning.logprobs == pytest.approx(old[:first] + new[first:], abs=1e-4)
    assert {len(sample.ids) for sample in queued} == {10}
