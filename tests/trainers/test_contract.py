"""What both trainers must do alike."""

import asyncio
import copy
import functools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from agentic_rl.batching.rows import to_batch
from agentic_rl.core.sampling import SampleRequest, SamplingSettings
from agentic_rl.models.config import ModelSpec
from tests.support import local, reference
from tests.support.batches import LOSS, long_batch, random_batch, train, trainable
from tests.support.episodes import episode, turn
from tests.support.local import gradients, load_weights, make_sampler
from tests.support.tiny import FAMILIES, OTHERS

LAYOUTS = {
    "one row each": st.just({"micro_batch_tokens": 1, "min_shared_tokens": None}),
    "packed": st.builds(dict, micro_batch_tokens=st.integers(40, 900), min_shared_tokens=st.none()),
    "forest": st.builds(
        dict, micro_batch_tokens=st.integers(1, 300), min_shared_tokens=st.sampled_from([1, 16])
    ),
}
load_reference = functools.cache(reference.load)
HF_FAMILIES = ["llama", "qwen3-moe", "deepseek-v3", *OTHERS]
MODELS = [
    *(("megatron", family) for family in FAMILIES),
    *(("hf", family) for family in HF_FAMILIES),
]
each_model = pytest.mark.parametrize(("make_trainer", "family"), MODELS, indirect=["make_trainer"])
each_backend = pytest.mark.parametrize("make_trainer", ["megatron", "hf"], indirect=True)
each_adam = pytest.mark.parametrize("make_trainer", ["megatron", "on host", "hf"], indirect=True)


@pytest.fixture(scope="module")
def make_trainer(request):
    if request.param == "on host":
        return functools.partial(local.make_trainer, adam_on_host=True)
    return functools.partial(local.make_trainer, backend=request.param)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@each_model
@settings(max_examples=6)
@given(seed=st.integers(0, 2**32), data=st.data())
def test_gradients_equal_plain_transformers(make_trainer, tiny, family, layout, seed, data):
    episodes, advantages, batch = random_batch(seed)
    model = load_reference(tiny(family))
    model.zero_grad()
    reference.grpo_loss(model, episodes, advantages, old=model, entropy_coef=0.05).backward()

    trainer = make_trainer(tiny(family), **data.draw(LAYOUTS[layout]))
    trainer.forward_backward(batch, LOSS)

    expected = reference.gradients(model)
    assert max(gradient.abs().max() for gradient in expected.values()) > 1e-2
    torch.testing.assert_close(gradients(trainer), expected, atol=1e-5, rtol=0)


@each_backend
def test_a_shared_prefix_is_computed_once(make_trainer, tiny):
    prefix = list(range(3, 43))
    batch = to_batch([episode(turn(prefix, [50 + i, 9, 9])) for i in range(4)])
    assert make_trainer(tiny()).score(batch).computed_tokens == 40 + 4 * 2
    assert make_trainer(tiny(), min_shared_tokens=None).score(batch).computed_tokens == 4 * 42


@pytest.mark.parametrize("free_bytes", [2**33, 0], ids=["plain", "recomputed"])
@each_backend
def test_rows_above_the_budget_share_their_prefix_and_keep_their_gradient(
    make_trainer, tiny, monkeypatch, free_bytes
):
    episodes, advantages, batch = long_batch()
    model = reference.load(tiny("qwen3"))
    reference.grpo_loss(model, episodes, advantages, old=model, entropy_coef=0.05).backward()
    monkeypatch.setattr(type(local.CPU), "free_bytes", lambda _: free_bytes)

    trainer = make_trainer(tiny("qwen3"), micro_batch_tokens=16)
    computed = trainer.forward_backward(batch, LOSS).computed_tokens

    torch.testing.assert_close(gradients(trainer), reference.gradients(model), atol=1e-5, rtol=0)
    assert trainer.share.recompute == (not free_bytes)
    if free_bytes:
        assert computed == 150 + (4 + 5 + 6 + 7) + 121 + 6 * 5


@each_adam
def test_updates_equal_adamw_with_clipping_and_decay(make_trainer, tiny):
    model = reference.load(tiny("qwen2"))
    matrices = [p for p in model.parameters() if p.ndim == 2]
    vectors = [p for p in model.parameters() if p.ndim == 1]
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    adam = torch.optim.AdamW(groups, lr=1e-3, betas=(0.8, 0.9), eps=1e-4, weight_decay=0.1)
    keys = {"adam_betas": (0.8, 0.9), "adam_eps": 1e-4, "weight_decay": 0.1, "max_grad_norm": 0.1}
    trainer = make_trainer(tiny("qwen2"), keys)
    for seed in range(3):
        episodes, advantages, batch = random_batch(seed)
        adam.zero_grad()
        reference.grpo_loss(model, episodes, advantages, old=model, entropy_coef=0.05).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        adam.step()
        trainer.forward_backward(batch, LOSS)
        assert trainer.step(1e-3) == pytest.approx(float(norm), rel=1e-5)
        assert norm > 0.1
    expected = dict(model.named_parameters())
    torch.testing.assert_close(dict(trainer.weights()), expected, atol=1e-6, rtol=0)


@each_backend
def test_gradients_add_up_until_a_step_divides_and_applies_them(make_trainer, tiny):
    model = reference.load(tiny("qwen2"))
    adam = torch.optim.Adam(model.parameters(), lr=1e-3, eps=1e-3)
    trainer = make_trainer(tiny("qwen2"), {"adam_eps": 1e-3, "max_grad_norm": None})
    for seeds in ((0, 1), (2,)):
        adam.zero_grad()
        for episodes, advantages, batch in map(random_batch, seeds):
            loss = reference.grpo_loss(model, episodes, advantages, old=model, entropy_coef=0.05)
            (loss / 7).backward()
            trainer.forward_backward(batch, LOSS)
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
        adam.step()
        assert trainer.step(1e-3, denominator=7) == pytest.approx(float(norm), rel=1e-5)
    expected = dict(model.named_parameters())
    torch.testing.assert_close(dict(trainer.weights()), expected, atol=1e-6, rtol=0)


@each_model
def test_sampler_and_trainer_agree_after_an_update(make_trainer, tiny, family):
    trainer, sampler = make_trainer(tiny(family)), make_sampler(tiny(family))
    sampling = SamplingSettings(max_new_tokens=12, temperature=0.7)
    prompts = [[*range(3, 30), 40 + i // 3] for i in range(6)]

    async def largest_gap():
        requests = [SampleRequest(prompt, sampling, seed) for seed, prompt in enumerate(prompts)]
        samples = await asyncio.gather(*map(sampler.sample, requests))
        turns = [
            turn(p, s.ids, None, 0.7, s.logprobs) for p, s in zip(prompts, samples, strict=True)
        ]
        batch = to_batch(list(map(episode, turns)))
        return (trainer.score(batch).outputs.logprobs - batch.columns.sampler_logprobs).abs().max()

    async def scenario():
        assert await largest_gap() < 1e-4
        train(trainer, [0])
        assert await largest_gap() > 1e-1
        await sampler.sleep()
        await load_weights(sampler, trainer.weights(), version=1)
        await sampler.wake()
        assert await largest_gap() < 1e-4

    asyncio.run(scenario())


@each_adam
def test_a_gradient_that_is_not_finite_is_not_applied(make_trainer, tiny):
    trainer = make_trainer(tiny())
    before = copy.deepcopy(dict(trainer.weights()))
    trainer.forward_backward(trainable([episode()], [math.inf]), LOSS)
    assert not math.isfinite(trainer.step(1e-2))
    torch.testing.assert_close(dict(trainer.weights()), before, atol=0, rtol=0)
    fresh = make_trainer(tiny())  # Adam's moments and its count of updates are untouched too
    for each in (trainer, fresh):
        each.forward_backward(trainable([episode()], [1.0]), LOSS)
        each.step(1e-2)
    torch.testing.assert_close(dict(trainer.weights()), dict(fresh.weights()), atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@each_adam
def test_training_goes_on_exactly_after_save_and_load(make_trainer, tiny, tmp_path, dtype):
    unbroken = make_trainer(tiny("qwen2"), dtype=dtype)
    train(unbroken, [0, 1])
    unbroken.save(tmp_path)
    resumed = make_trainer(tiny("qwen2"), dtype=dtype)
    resumed.load(tmp_path)
    torch.testing.assert_close(train(resumed, [2, 3]), train(unbroken, [2, 3]), atol=0, rtol=0)


@each_backend
def test_bfloat16_gradients_point_the_same_way(make_trainer, tiny):
    flat = []
    for dtype in (torch.float32, torch.bfloat16):
        trainer = make_trainer(tiny("qwen3"), dtype=dtype)
        trainer.forward_backward(random_batch(0)[2], LOSS)
        flat.append(torch.cat([gradient.flatten() for gradient in gradients(trainer).values()]))
    assert torch.cosine_similarity(*flat, dim=0) > 0.99


@pytest.mark.parametrize("backend", ["megatron", "hf"])
def test_a_frozen_model_goes_to_the_host_once(tiny, monkeypatch, backend):
    local.start_alone()
    keys, batch = local.trainer_settings(backend=backend), random_batch(0)[2]
    model = local.Dealing(keys.backend.load(tiny(), keys, ModelSpec(), None))
    expected = model.score(batch).outputs
    model.offload(keep_weights=False)
    model.restore()
    with monkeypatch.context() as patch:
        patch.setattr(torch.UntypedStorage, "copy_", None)
        model.offload(keep_weights=False)
    model.restore()
    torch.testing.assert_close(model.score(batch).outputs, expected, atol=0, rtol=0)


@each_model
def test_the_export_scores_in_transformers_as_in_the_trainer(make_trainer, tiny, tmp_path, family):
    trainer = make_trainer(tiny(family))
    train(trainer, [0])
    trainer.export(tmp_path)
    sample = episode(turn([5, 6, 7], [8, 9, 10]))
    exported = reference.score_episode(reference.load(tmp_path), sample)[0]
    trained = trainer.score(to_batch([sample])).outputs.logprobs
    untrained = make_trainer(tiny(family)).score(to_batch([sample])).outputs.logprobs
    torch.testing.assert_close(exported, trained, atol=1e-5, rtol=0)
    assert (exported - untrained).abs().max() > 1e-2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@each_adam
def test_an_offloaded_trainer_saves_and_goes_on_exactly(make_trainer, tiny, tmp_path, dtype):
    resident, offloaded = (make_trainer(tiny("qwen2"), dtype=dtype) for _ in range(2))
    for seed in range(2):
        expected = train(resident, [seed])
        offloaded.restore()
        train(offloaded, [seed])
        for keep_weights in (True, False):
            offloaded.offload(keep_weights=keep_weights)
            torch.testing.assert_close(dict(offloaded.weights()), expected, atol=0, rtol=0)
    resident.save(tmp_path / "resident")
    offloaded.save(tmp_path / "offloaded")
    saved = [[f.read_bytes() for f in sorted(d.rglob("*.*"))] for d in tmp_path.iterdir()]
    assert saved[0] == saved[1] != []
