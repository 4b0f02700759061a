"""LoRA on Megatron, against transformers with PEFT."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from agentic_rl.algorithms.losses import Divergence, PolicyLoss
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.devices.grouped import _lie_end_to_end
from agentic_rl.errors import UserError
from agentic_rl.weights.hf_folder import WeightFiles
from agentic_rl.weights.pieces import open_tensors
from tests.support import reference
from tests.support.batches import LOSS, long_batch, random_batch, train
from tests.support.local import gradients, make_frozen, make_trainer
from tests.support.ranks import on_ranks
from tests.support.tiny import save_model

pytestmark = pytest.mark.slow

LORA = {"lora_rank": 3, "lora_alpha": 5, "adam_eps": 1e-3, "weight_decay": 0.1}
KINDS = ("adapters", "exp_avg", "exp_avg_sq")
# A family, its layers, a layout, and other keys.
CASES = {
    "tp4-above-key-heads": ("qwen2", 2, Parallelism(tensor=4), {}),
    "tp2-pp2-sp-some-targets": (
        *("qwen3", 3, Parallelism(tensor=2, pipeline=2, sequence=True)),
        {"lora_targets": ("q_proj", "v_proj", "up_proj"), "recompute": True},
    ),
    "moe-cp2-ep2": ("qwen3-moe", 2, Parallelism(context=2, expert=2), {"recompute": True}),
    "glm-dp2-ep2": ("glm4-moe", 2, Parallelism(data=2, expert=2), {"adam_on_host": True}),
    "deepseek-tp2": ("deepseek-v3", 2, Parallelism(tensor=2, expert=2, sequence=True), {}),
}


def saved(folder):
    return {kind: dict(open_tensors(folder / kind)) for kind in KINDS}


def logprobs(model, episodes):
    return torch.cat([reference.score_episode(model, episode)[0] for episode in episodes])


def assert_equals_peft(tmp_path, family, layers, parallelism, keys):
    folder = save_model(tmp_path / "model", family, num_hidden_layers=layers, vocab_size=331)
    episodes, advantages, batch = long_batch()

    def work():
        options = {"parallelism": parallelism, "micro_batch_tokens": 16}
        trainer = make_trainer(folder, **LORA, **keys, **options)
        trainer.save(tmp_path / "initial")
        train(trainer, [0], lr=0.1)  # until then the up matrices are zero, and hide the down ones
        trainer.offload(keep_weights=False)
        trainer.export(tmp_path / "export")
        trainer.save(tmp_path / "saved")
        trainer.restore()
        base = trainer.without_adapters().score(batch).outputs.logprobs
        trained = trainer.forward_backward(batch, LOSS).outputs.logprobs
        return base, trained, gradients(trainer), trainer.step(0.1), dict(trainer.weights())

    base, trained, found, norm, weights = on_ranks(parallelism, work)

    plain = reference.load(folder)
    torch.testing.assert_close(base, logprobs(plain, episodes), atol=1e-5, rtol=0)
    assert (trained - base).abs().max() > 0.1
    peft = PeftModel.from_pretrained(plain, tmp_path / "export/adapter", is_trainable=True)
    for model in (peft, reference.load(tmp_path / "export")):
        torch.testing.assert_close(trained, logprobs(model, episodes), atol=1e-5, rtol=0)
    reference.grpo_loss(peft, episodes, advantages, old=peft, entropy_coef=0.05).backward()
    expected = {name: p.grad for name, p in plain.named_parameters() if p.requires_grad}
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    assert norm == pytest.approx(float(torch.nn.utils.get_total_norm(expected.values())), 1e-5)

    alone = make_trainer(folder, **LORA, lora_targets=keys.get("lora_targets", ()))
    alone.save(tmp_path / "initial alone")
    both = saved(tmp_path / "initial"), saved(tmp_path / "initial alone")
    torch.testing.assert_close(*both, atol=0, rtol=0)
    alone.load(tmp_path / "saved")
    alone.forward_backward(batch, LOSS)
    alone.step(0.1)
    torch.testing.assert_close(dict(alone.weights()), weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_gradients_and_exports_are_pefts_and_no_layout_shows_in_a_checkpoint(tmp_path, case):
    assert_equals_peft(tmp_path, *CASES[case])


@pytest.mark.parametrize("family", ["qwen3-moe", "deepseek-v3"])
def test_the_same_layers_learn_in_the_same_way_as_with_the_hf_trainer(tiny, tmp_path, family):
    ours, theirs = (make_trainer(tiny(family), backend=b, **LORA) for b in ("megatron", "hf"))
    theirs.save(tmp_path / "start")
    ours.load(tmp_path / "start")
    for name, trainer in (("ours", ours), ("theirs", theirs)):
        train(trainer, [0, 1])
        trainer.save(tmp_path / name)
    both = saved(tmp_path / "ours"), saved(tmp_path / "theirs")
    torch.testing.assert_close(*both, atol=1e-5, rtol=0)
    assert ours.checkpoint_bytes() == theirs.checkpoint_bytes()


def test_adapters_start_as_pefts_do(tiny, tmp_path):
    make_trainer(tiny(), lora_rank=64).save(tmp_path)
    plain, ours = reference.load(tiny()), saved(tmp_path)["adapters"]
    get_peft_model(plain, LoraConfig(r=64, target_modules="all-linear"))
    theirs = {name: p.detach().std() for name, p in plain.named_parameters() if p.requires_grad}
    torch.testing.assert_close({n: t.std() for n, t in ours.items()}, theirs, atol=0, rtol=0.1)
    assert len({float(t.sum()) for name, t in ours.items() if "lora_A" in name}) == len(ours) / 2


def value_loss(outputs, columns):
    return (outputs.values - columns.advantages).square()


def test_a_policy_and_a_critic_in_bfloat16_resume_exactly(tiny, tmp_path):
    folder, layout = tiny("qwen3"), Parallelism(tensor=2, data=2, sequence=True)

    def work():
        for critic, loss in ((False, LOSS), (True, value_loss)):
            options = {"critic": critic, "parallelism": layout, "adam_on_host": critic}
            first, second = (make_trainer(folder, LORA, torch.bfloat16, **options) for _ in "ab")
            for trainer, seed, name in ((first, 0, "a"), (first, 1, "b"), (second, 1, "c")):
                if trainer is second:
                    trainer.load(tmp_path / f"{critic}/a")
                trainer.forward_backward(random_batch(seed)[2], loss)
                trainer.step(1e-2)
                trainer.save(tmp_path / f"{critic}/{name}")

    on_ranks(layout, work)
    for critic in (False, True):
        before, unbroken, resumed = (saved(tmp_path / f"{critic}/{name}") for name in "abc")
        torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)
        assert all((t != before["adapters"][n]).any() for n, t in resumed["adapters"].items())
        others = [name for name in resumed["adapters"] if ".lora_" not in name]
        assert others == ["score.weight"] * critic


def test_in_bfloat16_a_merged_weight_is_rounded_once_and_the_base_stays(
    tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr("agentic_rl.weights.trained._MERGED_AT_ONCE", 500)
    trainer, base = make_trainer(tiny(), LORA, torch.bfloat16), WeightFiles(tiny())
    for seed in range(3):
        weights = train(trainer, [seed])
    trainer.save(tmp_path)
    expected = {name: tensor.bfloat16() for name, tensor in base.items()}
    for name, down in (adapters := saved(tmp_path)["adapters"]).items():
        if ".lora_A." in name:
            up, own = adapters[name.replace("_A.", "_B.")], name.replace("lora_A.default.", "")
            expected[own] = (expected[own].float() + 5 / 3 * up @ down).bfloat16()
    torch.testing.assert_close(weights, expected, atol=0, rtol=0)


def test_the_base_has_no_training_state_and_goes_to_the_host_once(tiny, monkeypatch):
    resident, offloaded = (make_trainer(tiny("glm4-moe"), **LORA) for _ in range(2))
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
    # Megatron pads each parameter in its buffer a little.
    assert sum(sizes) == pytest.approx(offloaded.checkpoint_bytes(), rel=0.1)
    assert not any(p.untyped_storage().nbytes() for p in offloaded._chunks[0].parameters())
    base = resident._shards.parameters
    assert not any(hasattr(p, "main_grad") or p.grad is not None for p in base.values())
    experts = [p for name, p in base.items() if "local_experts" in name and "fc1" in name]
    assert _lie_end_to_end(experts)


def test_the_policy_without_adapters_teaches_as_the_starting_model_does(tiny):
    trainer, batch = make_trainer(tiny(), **LORA, recompute=True), random_batch(0)[2]
    train(trainer, [0], lr=0.1)
    batch, found = type(batch)(batch.rows, batch.columns, batch.rows), []
    for teacher in (trainer.without_adapters(), make_frozen(tiny())):
        trainer.forward_backward(batch, PolicyLoss(Divergence()), teacher)
        found.append(gradients(trainer))
        assert trainer.step(0.0) > 1e-3
    torch.testing.assert_close(*found, atol=1e-6, rtol=0)


def test_ranks_that_own_no_part_of_a_small_adapter(tmp_path):
    folder, layout = save_model(tmp_path / "model", num_hidden_layers=1), Parallelism(data=3)

    def work(**options):
        trainer = make_trainer(folder, LORA | {"lora_rank": 1}, lora_targets=("k_proj",), **options)
        train(trainer, [0])
        trainer.save(place := tmp_path / str(len(options)))
        trainer.load(place)
        return train(trainer, [1])

    split = on_ranks(layout, lambda: work(parallelism=layout))
    torch.testing.assert_close(split, work(), atol=1e-6, rtol=0)


def test_routed_experts_are_no_target(tiny):
    with pytest.raises(UserError, match=r"has no up_proj; it has \['k_proj', 'o_proj', 'q_proj', "):
        make_trainer(tiny("qwen3-moe"), lora_rank=2, lora_targets=("up_proj",))
