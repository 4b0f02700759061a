"""GLM-4.5 and DeepSeek-V3 on real vLLM, against transformers."""

import asyncio
import os
from dataclasses import replace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from agentic_rl.agents.routes import RouteKeeper
from agentic_rl.core.episode import Turn
from agentic_rl.devices.selection import DEVICES
from agentic_rl.errors import UserError
from agentic_rl.samplers.backend import open_sampler
from agentic_rl.samplers.vllm.backend import Vllm
from tests.support import reference
from tests.support.batches import train
from tests.support.episodes import episode
from tests.support.local import load_weights, make_trainer, sampler_settings
from tests.support.requests import PROMPT, mixed_requests, request
from tests.support.routes import gaps
from tests.support.tiny import save_model

EXPERTS = {
    "n_routed_experts": 16,
    "num_experts_per_tok": 4,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 24,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
    "tie_word_embeddings": False,
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256}
MODELS = {
    "glm4_moe": {"head_dim": 16, "use_qk_norm": True, "attention_bias": True},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 24,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 12,
        "qk_rope_head_dim": 8,
        "v_head_dim": 10,
        "rope_parameters": YARN | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
}


def make_model(folder, kind, seed):
    save_model(folder, seed=seed, model_type=kind, **EXPERTS, **MODELS[kind])
    tensors = load_file(file := folder / "model.safetensors")
    tensors["model.layers.1.mlp.gate.e_score_correction_bias"] = torch.randn(16) / 2
    save_file(tensors, file, {"format": "pt"})
    return folder


async def largest_gap(sampler, folder):
    model, requests = reference.load(folder), mixed_requests(12)
    samples = await asyncio.gather(*map(sampler.sample, requests))
    return max(
        (torch.tensor(got.logprobs) - reference.score(model, asked.prompt_ids, got.ids, 0.7)[0])
        .abs()
        .max()
        for asked, got in zip(requests, samples, strict=True)
    )


async def assert_replay_closes_the_gap(sampler, trainer):
    """The sampler gets other biases than the trainer has, which change only its experts."""

    async def update(version, stop):
        await stop()
        weights = train(trainer, [version], lr=0.02).items()
        perturbed = [(n, w.roll(version) if "correction_bias" in n else w) for n, w in weights]
        await load_weights(sampler, perturbed, version)
        await sampler.wake()

    async def turn(keeper, asked):
        return Turn.of(await keeper.sample(asked), None, asked.prompt_ids, asked.settings, {})

    async def conversation(seed):
        keeper, history, turns = RouteKeeper(sampler), PROMPT, []
        for stop in ((), tuple("aeiou"), ()):
            asked = request(history, seed, 25, stop=stop, min_new_tokens=3, temperature=2.0)
            turns.append(await turn(keeper, asked))
            history = history + turns[-1].sampled_ids + [5, 6]
        assert [t.routes.start for t in turns[1:]] == [t.routes.stop for t in turns[:-1]]
        return episode(*turns)

    await update(2, sampler.sleep)
    episodes = await asyncio.gather(*map(conversation, range(4)))
    assert sampler.reused_tokens
    assert any(
        e.turns[1].finish_reason == "stop" and e.turns[1].sampled_ids[-1] != 2 for e in episodes
    )
    replayed, own = gaps(trainer, episodes, version=2)
    assert replayed < 1e-4 < 1e-3 < own

    for version in (2, 3):  # a pause that changes nothing, and one for new weights
        under_way = asyncio.create_task(turn(sampler, request(seed=version, tokens=80)))
        await sampler.sample(request(tokens=3))
        await sampler.pause()
        assert not under_way.done()
        await (sampler.wake() if version == 2 else update(version, sampler.pause))
        replayed, own = gaps(trainer, [*episodes, episode(await under_way)], version)
        assert replayed < 1e-4 < 1e-3 < own


def with_copies_as_on_ascend(monkeypatch):
    ours = "agentic_rl.samplers.vllm.engine.with_options"
    extension = {"worker_extension_cls": "tests.support.as_on_ascend.WorkerExtension"}
    monkeypatch.setattr(ours, lambda arguments, options: arguments | options | extension)


@pytest.mark.slow
@pytest.mark.usefixtures("needs_vllm")
@pytest.mark.parametrize("kind", MODELS)
def test_logprobs_are_transformers_after_a_sync_and_routes_replay(tmp_path, monkeypatch, kind):
    old, new = (make_model(tmp_path / str(seed), kind, seed) for seed in range(2))
    options = {"max_num_batched_tokens": 32, "max_num_seqs": 8}
    settings = sampler_settings(128, backend="vllm", engine_options=options)
    settings = replace(settings, gives_routes=True)

    async def scenario():
        sampler = await open_sampler(old, settings)
        try:
            assert sampler._engine.vllm_config.scheduler_config.max_num_seqs == 8
            assert await largest_gap(sampler, old) < 1e-4
            await sampler.sleep()
            await load_weights(sampler, load_file(new / "model.safetensors").items(), 1)
            await sampler.wake()
            assert await largest_gap(sampler, new) < 1e-4
            await assert_replay_closes_the_gap(sampler, make_trainer(new))
        finally:
            await sampler.close()

    with mock.patch.dict(os.environ):
        settings.backend._set_variables()
        with_copies_as_on_ascend(monkeypatch)
        asyncio.run(scenario())


@pytest.mark.parametrize("setting", [{"rope_interleave": False}, {"attention_bias": True}])
def test_a_setting_that_vllm_would_ignore_is_refused(setting):
    with pytest.raises(UserError, match=f"would ignore this model's {next(iter(setting))}"):
        Vllm.check_model(AutoConfig.for_model("deepseek_v3", **setting), DEVICES["cuda"])
