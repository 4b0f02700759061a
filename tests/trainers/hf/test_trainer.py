import pytest
import torch
from peft import PeftModel
from transformers import AutoModel

from agentic_rl.algorithms.critic import ClippedValueLoss
from agentic_rl.batching.rows import to_batch
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.errors import UserError
from agentic_rl.weights.hf_folder import WeightFiles
from agentic_rl.weights.pieces import open_tensors
from tests.support import reference
from tests.support.batches import LOSS, random_batch, train, trainable
from tests.support.episodes import episode, turn
from tests.support.local import gradients, make_trainer
from tests.support.ranks import on_ranks
from tests.support.tiny import save_model

LORA = {"lora_rank": 3, "lora_alpha": 6}
SAMPLE = episode(turn([5, 6, 7], [8, 9, 10]))
SMOOTH = {"adam_eps": 1e-3}


def scores(model):
    return model.score(to_batch([SAMPLE])).outputs.logprobs


@pytest.mark.parametrize("family", ["qwen2", "qwen3.5"])
def test_lora_keeps_the_base_as_reference_and_exports_both_forms(tiny, tmp_path, family):
    trainer = make_trainer(tiny(family), backend="hf", **LORA)
    train(trainer, [0, 1])
    trainer.export(tmp_path)
    base = reference.load(tiny(family))
    untrained = reference.score_episode(base, SAMPLE)[0]
    torch.testing.assert_close(scores(trainer.without_adapters()), untrained, atol=1e-5, rtol=0)
    assert (scores(trainer) - untrained).abs().max() > 1e-2
    for model in (reference.load(tmp_path), PeftModel.from_pretrained(base, tmp_path / "adapter")):
        torch.testing.assert_close(
            reference.score_episode(model, SAMPLE)[0], scores(trainer), atol=1e-5, rtol=0
        )


def test_the_model_under_the_adapters_goes_to_the_host_once(tiny, monkeypatch):
    resident, offloaded = (make_trainer(tiny(), backend="hf", **LORA) for _ in range(2))
    copy, sizes = torch.UntypedStorage.copy_, []
    monkeypatch.setattr(
        torch.UntypedStorage, "copy_", lambda a, b, **k: sizes.append(a.nbytes()) or copy(a, b, **k)
    )
    for seed in range(2):
        offloaded.restore()
        train(offloaded, [seed])
        sizes.clear()
        offloaded.offload(keep_weights=False)
        torch.testing.assert_close(
            dict(offloaded.weights()), train(resident, [seed]), atol=0, rtol=0
        )
    assert sum(sizes) == 12 * sum(parameter.numel() for parameter in offloaded._learning)


def test_an_unknown_lora_target(tiny):
    with pytest.raises(UserError, match=r"has no q_prj; it has .*q_proj"):
        make_trainer(tiny(), backend="hf", lora_rank=2, lora_targets=("q_prj",))


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_recomputation_changes_nothing(tiny, family):
    both = [make_trainer(tiny(family), backend="hf", recompute=on) for on in (False, True)]
    calls = [[], []]
    for trainer, own in zip(both, calls, strict=True):
        trainer._model.model.layers[0].mlp.register_forward_pre_hook(
            lambda *_, own=own: own.append(1)
        )
        trainer.forward_backward(random_batch(0)[2], LOSS)
    assert len(calls[1]) == 2 * len(calls[0])
    torch.testing.assert_close(*map(gradients, both), atol=1e-6, rtol=0)


def test_dropout_stays_off_under_recomputation(tmp_path):
    sizes = {"ffn_dim": 48, "word_embed_proj_dim": 32}
    folder = save_model(tmp_path, model_type="opt", dropout=0.5, attention_dropout=0.5, **sizes)
    trainer = make_trainer(folder, backend="hf", recompute=True)
    found = trainer.forward_backward(trainable([SAMPLE], [1.0]), LOSS).outputs.logprobs
    expected = reference.score_episode(reference.load(folder), SAMPLE)[0]
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def test_a_recurrent_critic_equals_plain_transformers(tiny):
    critic, batch = (
        make_trainer(tiny("qwen3.5"), backend="hf", critic=True),
        trainable([SAMPLE], [1.0]),
    )
    body, head = (
        AutoModel.from_pretrained(tiny("qwen3.5")),
        critic._scorer.score.weight.full_tensor().detach(),
    )
    values = body(torch.tensor([[5, 6, 7, 8, 9]])).last_hidden_state[0, 2:] @ head[0]
    ((values - 1).square().mean() / 2).backward()
    critic.forward_backward(
        batch.with_columns(old_values=values.detach(), returns=torch.ones(3)), ClippedValueLoss()
    )
    found = {name[6:]: grad for name, grad in gradients(critic).items() if name != "score.weight"}
    torch.testing.assert_close(found, reference.gradients(body), atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "lora"), [("qwen3-moe", {}), ("qwen3.5", LORA)])
def test_three_ranks_train_as_one_does_and_resume_on_one(tiny, tmp_path, family, lora):
    folder, split = tiny(family), Parallelism(data=3)

    def make(**options):
        return make_trainer(folder, SMOOTH, backend="hf", **lora, micro_batch_tokens=70, **options)

    def spread():
        trainer = make(parallelism=split)
        fewer_rows_than_ranks = trainable([SAMPLE], [1.0])
        trainer.forward_backward(fewer_rows_than_ranks, lambda outputs, _: 0 * outputs.logprobs)
        weights = train(trainer, [0, 1])
        trainer.offload(keep_weights=False)
        trainer.save(tmp_path)
        return weights

    alone, resumed = make(), make()
    torch.testing.assert_close(on_ranks(split, spread), train(alone, [0, 1]), atol=1e-5, rtol=0)
    resumed.load(tmp_path)
    torch.testing.assert_close(train(resumed, [2]), train(alone, [2]), atol=1e-5, rtol=0)


def test_a_routers_bias_is_saved_and_exported(tmp_path):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    folder = save_model(tmp_path / "model", model_type="glm4_moe", head_dim=8, **experts)
    trainer = make_trainer(folder, backend="hf")
    trainer.save(tmp_path / "saved")
    trainer.load(tmp_path / "saved")
    trainer.export(tmp_path / "export")
    assert set(WeightFiles(tmp_path / "export")) == set(WeightFiles(folder))
    assert any("correction_bias" in name for name in open_tensors(tmp_path / "saved/weights"))
