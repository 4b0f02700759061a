import asyncio
import json
import os
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from transformers import AutoConfig

from agentic_rl.batching.rows import to_batch
from agentic_rl.models.architecture import read_config
from agentic_rl.models.context import context_limit, trainable_context
from agentic_rl.samplers.backend import open_sampler
from tests.support import reference
from tests.support.episodes import episode, turn
from tests.support.local import make_sampler, make_trainer, sampler_settings
from tests.support.requests import request
from tests.support.tiny import LLAMA3_ROPE, save_model

WITH_VLLM = pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is absent")
ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 128}
LINEAR = {"rope_type": "linear", "factor": 8.0}
LONG = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
# A config.json's keys, its limit, and how much of that can be trained on.
CONFIGS = {
    "plain": ("qwen2", {}, 128, 128),
    "yarn": ("qwen2", {"rope_scaling": YARN}, 512, 512),
    "yarn, stated": ("qwen3", {"rope_scaling": YARN, "max_position_embeddings": 512}, 512, 512),
    "yarn, overstated": ("qwen3", {"rope_scaling": YARN | {ORIGINAL: 16}}, 64, 64),
    "yarn, no original": ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 1.5}}, 192, 192),
    "linear": ("llama", {"rope_scaling": LINEAR}, 1024, 1024),
    "llama3": ("llama", {"rope_scaling": LLAMA3_ROPE}, 128, 128),
    "dynamic": ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, 256, 128),
    "longrope": ("phi3", {"rope_scaling": LONG, ORIGINAL: 32}, 128, 32),
    "gemma3": ("gemma3_text", {"rope_scaling": LINEAR}, 128, 128),
    "by layer": ("olmo3", {"rope_scaling": YARN}, 512, 512),
    "another key": ("llama", {"seq_length": 64}, 64, 64),
    "cohere": ("cohere", {"model_max_length": 256}, 256, 256),
    "no rope": ("opt", {}, 128, 128),
}


def written(folder, name):
    model_type, keys, *limits = CONFIGS[name]
    config = {"model_type": model_type, "max_position_embeddings": 128} | keys
    (folder / "config.json").write_text(json.dumps(config))
    return limits


@pytest.mark.parametrize("name", CONFIGS)
def test_the_limit_follows_the_scaling(tmp_path, name):
    expected, config = written(tmp_path, name), read_config(tmp_path)
    assert [context_limit(config), trainable_context(config)] == expected


def test_a_recurrent_model_has_no_limit():
    assert trainable_context(AutoConfig.for_model("mamba")) > 2**40


@pytest.mark.slow
@pytest.mark.usefixtures("vllm_on_cpu")
@pytest.mark.parametrize("name", CONFIGS)
def test_the_limit_is_the_longest_that_vllm_takes(tmp_path, name):
    from vllm.config.model import _get_and_verify_max_len
    from vllm.transformers_utils.config import get_config
    from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase

    written(tmp_path, name)
    limit, theirs = context_limit(read_config(tmp_path)), get_config(tmp_path, False)
    derived = ModelArchConfigConvertorBase(theirs, theirs).derive_max_model_len_and_key()
    facts = mock.Mock(derived_max_model_len_and_key=derived)
    assert _get_and_verify_max_len(theirs, facts, None, limit, False, None) == limit
    with pytest.raises(ValueError, match="greater than the derived"):
        _get_and_verify_max_len(theirs, facts, None, limit + 1, False, None)


async def by_embedded(folder, asked):
    return await make_sampler(folder, context_tokens=512).sample(asked)


async def by_vllm(folder, asked):
    with mock.patch.dict(os.environ):
        sampler = await open_sampler(folder, sampler_settings(512, backend="vllm"))
        try:
            return await sampler.sample(asked)
        finally:
            await sampler.close()


@pytest.mark.slow
@pytest.mark.parametrize("sample_from", [by_embedded, pytest.param(by_vllm, marks=WITH_VLLM)])
def test_samplers_and_trainers_agree_up_to_the_end_of_a_yarn_context(tmp_path, sample_from):
    # Only vLLM reads `attn_factor`, and only transformers reads `attention_factor`.
    rope = YARN | {"rope_theta": 1e3, "attn_factor": 0.88, "attention_factor": 1.3}
    folder = save_model(tmp_path, "qwen3", max_position_embeddings=128, rope_parameters=rope)
    prompt = [3 + n % 300 for n in range(500)]
    sample = asyncio.run(sample_from(folder, request(prompt, tokens=12)))
    expected, _ = reference.score(reference.load(folder), prompt, sample.ids, 0.7)
    assert len(sample.ids) == 12
    assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    sampled = episode(turn(prompt, sample.ids))
    expected, _ = reference.score_episode(reference.load(folder), sampled)
    for backend in ("megatron", "hf"):
        scores = make_trainer(folder, backend=backend).score(to_batch([sampled])).outputs
        torch.testing.assert_close(scores.logprobs, expected, atol=1e-4, rtol=0)
