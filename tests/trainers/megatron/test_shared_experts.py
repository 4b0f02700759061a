"""What GLM-4.5 and DeepSeek-V3 have beside their parameters, and their variants."""

import shutil

import pytest
import torch

from agentic_rl.errors import UserError
from agentic_rl.weights.export import with_rest_of
from agentic_rl.weights.hf_folder import WeightFiles
from agentic_rl.weights.places import check_weights
from tests.support import reference
from tests.support.batches import LOSS, random_batch, train
from tests.support.folders import edit_weights
from tests.support.local import gradients, make_frozen, make_trainer
from tests.support.tiny import save_model

pytestmark = pytest.mark.slow
BIAS, MTP = "model.layers.1.mlp.gate.e_score_correction_bias", "model.layers.2.eh_proj.weight"
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 100.0}


@pytest.fixture
def folder(tiny, tmp_path):
    copy = shutil.copytree(tiny("glm4-moe"), tmp_path / "model")
    edit_weights(copy, {MTP: torch.randn(32, 64)})
    return copy


@pytest.mark.parametrize("backend", ["megatron", "hf"])
def test_the_bias_and_the_mtp_layer_are_exported_as_they_were(folder, tmp_path, backend):
    trainer, source = (
        make_trainer(folder, dtype=torch.bfloat16, backend=backend),
        WeightFiles(folder),
    )
    synced = train(trainer, [0, 1])
    assert torch.equal(synced[BIAS], source[BIAS])
    assert MTP not in synced
    trainer.export(tmp_path / "export")
    exported = WeightFiles(tmp_path / "export")
    assert set(exported) == set(source)
    assert all(torch.equal(exported[name], source[name]) for name in (BIAS, MTP))
    # The export of a checkpoint, which holds only what learns.
    assert dict(with_rest_of(folder, [])).keys() == {BIAS, MTP}


def test_training_leaves_the_routers_bias_alone(folder):
    train(trainer := make_trainer(folder), [0])
    [(_, bias)] = trainer._chunks[0].expert_biases()
    assert torch.equal(bias, WeightFiles(folder)[BIAS])


def test_a_missing_bias_and_a_layer_after_the_mtp_one_are_refused(folder):
    edit_weights(folder, {MTP.replace("2", "3"): torch.zeros(1)})
    with pytest.raises(UserError, match=r"no place for 1 tensor.*layers\.3"):
        make_frozen(folder)
    edit_weights(folder, {BIAS: None})
    with pytest.raises(UserError, match=f"lacks 1 tensor.*{BIAS}"):
        check_weights(WeightFiles(folder))


def test_the_router_scores_in_float32(tiny):
    model = make_trainer(tiny("qwen3-moe"), dtype=torch.bfloat16)._chunks[0]
    router, x = model.decoder.layers[0].mlp.router, torch.randn(5, 32).bfloat16()
    torch.testing.assert_close(router.gating(x), x.float() @ router.weight.float().T)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek-v3", {"q_lora_rank": None, "rope_interleave": False, "rms_norm_eps": 0.1}),
        ("glm4-moe", {"use_qk_norm": False, "attention_bias": False, "first_k_dense_replace": 0}),
    ],
)
def test_variants_have_transformers_gradients(tmp_path, family, changes):
    folder = save_model(tmp_path, family, rope_parameters=PLAIN_ROPE, **changes)
    (episodes, advantages, batch), plain = random_batch(0), reference.load(folder)
    reference.grpo_loss(plain, episodes, advantages, old=plain, entropy_coef=0.05).backward()
    (trainer := make_trainer(folder)).forward_backward(batch, LOSS)
    torch.testing.assert_close(gradients(trainer), reference.gradients(plain), atol=1e-5, rtol=0)
