"""Recurrent layers on real vLLM, against transformers and the trainer."""

import asyncio
import os
import sys
from unittest import mock

import pytest
from transformers import CONFIG_MAPPING, AutoConfig

from agentic_rl.batching.rows import to_batch
from agentic_rl.devices.selection import DEVICES
from agentic_rl.errors import UserError
from agentic_rl.samplers.backend import open_sampler
from agentic_rl.samplers.vllm.backend import Vllm
from tests.support import reference
from tests.support.batches import train
from tests.support.delta_nets import load_plain, save_delta_net
from tests.support.episodes import episode, turn
from tests.support.local import load_weights, make_trainer, sampler_settings
from tests.support.requests import request
from tests.support.tiny import YARN_ROPE

PROMPTS = [[5], [5, 6], *([*range(3, 90), *range(100, 100 + n)] for n in (1, 2, 9, 30))]


async def sampled(sampler):
    samples = await asyncio.gather(*(sampler.sample(request(p, n)) for n, p in enumerate(PROMPTS)))
    pairs = zip(PROMPTS, samples, strict=True)
    return [episode(turn(prompt, s.ids, None, 0.7, s.logprobs)) for prompt, s in pairs]


async def follow_updates(folder, settings):
    """Returns the largest gap to the trainer's log-probs after each update."""
    trainer, plain, gaps = make_trainer(folder, backend="hf"), load_plain(folder), []
    with mock.patch.dict(CONFIG_MAPPING._extra_content):  # vLLM puts its own config classes there
        sampler = await open_sampler(folder, settings)
    try:
        for seed, stop in enumerate([sampler.pause, sampler.sleep]):
            await sampled(sampler)  # its cache now holds states from the old weights
            train(trainer, [seed])
            await stop()
            await load_weights(sampler, trainer._as_stored(), seed + 1)
            await sampler.wake()
            reused = sampler.reused_tokens
            episodes = await sampled(sampler) + await sampled(sampler)
            assert (sampler.reused_tokens > reused) == settings.config.share_prefixes
            theirs = (batch := to_batch(episodes)).columns.sampler_logprobs
            gaps.append(float((trainer.score(batch).outputs.logprobs - theirs).abs().max()))
            untrained = reference.score_episode(plain, episodes[0])[0]
            assert (untrained - theirs[: len(untrained)]).abs().max() > 1e-2
    finally:
        await sampler.close()
    return gaps


@pytest.mark.slow
@pytest.mark.usefixtures("needs_vllm")
def test_no_state_outlives_a_sync_or_a_sleep(tmp_path):
    folder = save_delta_net(tmp_path, "qwen3_next")  # vLLM's Qwen3.5 needs torchvision
    options = {"max_num_batched_tokens": 48, "max_num_seqs": 4}
    settings = sampler_settings(256, backend="vllm", engine_options=options)
    with mock.patch.dict(os.environ):
        assert max(asyncio.run(follow_updates(folder, settings))) < 1e-4


@pytest.mark.parametrize(
    ("keys", "device", "said"),
    [
        ({"architectures": ["Qwen3_5ForCausalLM"]}, "cuda", "only with its vision encoder"),
        ({"rope_parameters": dict(YARN_ROPE)}, "cpu", "cannot run this qwen3_5_text"),
        ({}, "cpu", "needs torchvision"),
    ],
)
def test_what_vllm_cannot_start_is_refused(monkeypatch, keys, device, said):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(UserError, match=said):
        Vllm.check_model(AutoConfig.for_model("qwen3_5_text", **keys), DEVICES[device])
