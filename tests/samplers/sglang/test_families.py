"""DeepSeek-V3 on real SGLang, against transformers."""

import asyncio

import psutil
import pytest
from safetensors.torch import load_file

from agentic_rl.samplers.backend import open_sampler
from agentic_rl.weights.transports import BucketMeta, SharedMemory
from tests.support import reference
from tests.support.local import CPU, sampler_settings
from tests.support.requests import mixed_requests, request

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("needs_sglang")]


async def assert_it_follows(sampler, folder):
    model, requests = reference.load(folder), mixed_requests(12)
    samples = await asyncio.gather(*map(sampler.sample, requests))
    for asked, sample in zip(requests, samples, strict=True):
        expected, _ = reference.score(model, asked.prompt_ids, sample.ids, 0.7)
        assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


async def load_one_by_one(sampler, folder):
    """So the two halves of a fused projection are in different buckets."""
    transport = SharedMemory(CPU, receivers=1)
    sender = transport.open_sender(0)
    await sampler.connect(transport, 0)
    await sampler.begin_update()
    for name, tensor in load_file(folder / "model.safetensors").items():
        await sampler.load([BucketMeta.send({name: tensor}, sender)])
    await sampler.finish_update(1)


def test_latent_attention_follows_a_sync_and_then_a_ranks_death_is_noticed(tiny, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    old, new = (tiny("deepseek-v3", seed) for seed in range(2))

    async def scenario():
        sampler = await open_sampler(old, sampler_settings(128, backend="sglang"))
        try:
            await assert_it_follows(sampler, old)
            await sampler.sleep()
            await load_one_by_one(sampler, new)
            await sampler.wake()
            await assert_it_follows(sampler, new)

            children = psutil.Process(sampler._engine._process.pid).children()
            next(child for child in children if child.name().startswith("sglang::")).kill()
            with pytest.raises(RuntimeError, match="engine has ended"):
                await sampler.sample(request())
            assert sampler.is_dead
        finally:
            await sampler.close()

    asyncio.run(scenario())
