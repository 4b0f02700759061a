"""Every layout against one process, which test_trainer.py checks against transformers."""

from collections import ChainMap
from contextlib import nullcontext

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from agentic_rl.algorithms.losses import PolicyLoss, SequenceClipped
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.weights.hf_folder import WeightFiles
from agentic_rl.weights.pieces import open_tensors
from agentic_rl.weights.transports import in_buckets
from tests.support import reference
from tests.support.batches import LOSS, long_batch, random_batch, train, trainable
from tests.support.local import gradients, make_trainer
from tests.support.ranks import on_ranks
from tests.support.routes import force_routes, routers, with_random_routes
from tests.support.tiny import save_model

pytestmark = pytest.mark.slow

ADAM = {"adam_eps": 1e-3, "weight_decay": 0.1, "max_grad_norm": 0.1}
DENSE = {
    "tp2": Parallelism(tensor=2),
    "pp2": Parallelism(pipeline=2),
    "dp2": Parallelism(data=2),
    "tp2-pp2-sp": Parallelism(tensor=2, pipeline=2, sequence=True),
    "pp2-vp2": Parallelism(pipeline=2, virtual_pipeline=2),
    "pp2-dp2": Parallelism(pipeline=2, data=2),
    "cp2": Parallelism(context=2),
}
EXPERTS = {
    "ep2": Parallelism(data=2, expert=2),
    "ep2-dp4": Parallelism(data=4, expert=2),
    "ep2-tp2-sp": Parallelism(tensor=2, data=2, expert=2, sequence=True),
    "ep2-over-tp2": Parallelism(tensor=2, expert=2, sequence=True),
    "experts-tp2": Parallelism(tensor=2, sequence=True),
    "ep2-pp2": Parallelism(pipeline=2, data=2, expert=2),
}
# Against transformers itself: a family, its layers, and a layout.
DIRECT = {
    "cp2": ("qwen2", 4, Parallelism(context=2)),
    "cp2-tp2": ("qwen3", 4, Parallelism(context=2, tensor=2)),  # more ranks than key-value heads
    "cp2-tp2-sp": ("qwen2", 4, Parallelism(context=2, tensor=2, sequence=True)),
    "cp2-pp2": ("qwen3", 4, Parallelism(context=2, pipeline=2)),
    "cp2-ep2-dp2": ("qwen3-moe", 4, Parallelism(context=2, data=2, expert=2)),
    "uneven-pp2": ("qwen3", 5, Parallelism(pipeline=2)),
    "uneven-pp2-vp2": ("qwen2", 5, Parallelism(pipeline=2, virtual_pipeline=2)),
    "tp4-above-key-heads": ("qwen2", 2, Parallelism(tensor=4)),
    "glm-tp4-ep2": ("glm4-moe", 3, Parallelism(tensor=4, expert=2, sequence=True)),
    "deepseek-tp2-ep2": ("deepseek-v3", 3, Parallelism(tensor=2, expert=2, sequence=True)),
    "deepseek-dense-stage": ("deepseek-v3", 2, Parallelism(pipeline=2, context=2, expert=2)),
    "glm-pp2-vp2": ("glm4-moe", 6, Parallelism(pipeline=2, virtual_pipeline=2)),
}


def model(tmp_path, family, layers=4, **changes):
    # Four layers for virtual stages, and a vocabulary that ranks cannot split evenly.
    sizes = {"num_hidden_layers": layers, "vocab_size": 331}
    return save_model(tmp_path / "model", family, **sizes, **changes)


def value_loss(outputs, columns):
    return (outputs.values - columns.advantages).square()


def one_update(folder, loss=LOSS, **options):
    trainer, batch = make_trainer(folder, ADAM, **options), random_batch(0)[2]
    results = {"scores": trainer.score(batch).outputs._asdict()}
    # So few rows that some ranks get none.
    trainer.forward_backward(batch.select([0]), loss)
    results["gradients of one row"] = gradients(trainer)
    results["outputs"] = trainer.forward_backward(batch, loss).outputs._asdict()
    results["gradients"] = gradients(trainer)
    results["norm"] = trainer.step(1e-2)
    # Buckets so small that a layer's experts take several, and the embedding exceeds one.
    results["synced"] = dict(ChainMap(*in_buckets(trainer.weights(), 2**14)))
    return results | {"weights": dict(trainer.weights())}


def assert_same_as_one_process(folder, parallelism, recompute=False, **options):
    split = {"parallelism": parallelism, "micro_batch_tokens": 70, "recompute": recompute}
    actual = on_ranks(parallelism, lambda: one_update(folder, **options, **split))
    expected = one_update(folder, **options)
    assert actual.pop("norm") == pytest.approx(expected.pop("norm"), rel=1e-5)
    torch.testing.assert_close(actual["synced"], actual["weights"], atol=0, rtol=0)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", ["qwen2", "qwen3"], ids=["untied", "tied"])
@pytest.mark.parametrize("layout", DENSE)
def test_dense_layouts(tmp_path, layout, family):
    assert_same_as_one_process(model(tmp_path, family), DENSE[layout])


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("layout", EXPERTS)
def test_expert_layouts(tmp_path, layout, tied):
    folder = model(tmp_path, "qwen3-moe", tie_word_embeddings=tied)
    assert_same_as_one_process(folder, EXPERTS[layout])


@pytest.mark.parametrize("layout", DIRECT)
def test_gradients_equal_plain_transformers(tmp_path, layout):
    (family, layers, parallelism), (episodes, advantages, batch) = DIRECT[layout], long_batch()
    plain = reference.load(folder := model(tmp_path, family, layers))
    if routers(plain):  # most tokens then replay a route, and the others choose their own
        episodes, by_prefix = with_random_routes(episodes, plain)
        force_routes(plain, by_prefix)
        batch = trainable(episodes, advantages)
    reference.grpo_loss(plain, episodes, advantages, old=plain, entropy_coef=0.05).backward()

    stored = dict(WeightFiles(folder))

    def work():
        found, options = [], {"parallelism": parallelism, "micro_batch_tokens": 16}
        for recompute in (False, True):
            trainer = make_trainer(folder, recompute=recompute, **options)
            torch.testing.assert_close(dict(trainer.weights()), stored, atol=0, rtol=0)
            computed = trainer.forward_backward(batch, LOSS).computed_tokens
            found.append((gradients(trainer), computed, trainer.step(1e-2)))
        return found

    expected = reference.gradients(plain)
    for found, computed, norm in on_ranks(parallelism, work):
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
        assert norm == pytest.approx(float(torch.nn.utils.get_total_norm(expected.values())), 1e-5)
        assert computed < 1.02 * 323


def test_under_context_parallelism_a_loss_sees_whole_episodes(tmp_path):
    def loss(outputs, columns):
        old = -5.0 - columns.advantages
        return PolicyLoss(SequenceClipped(9, 9))(outputs, columns | {"old_logprobs": old})

    def work(**options):
        trainer, batch = make_trainer(folder, **options), long_batch()[2].select(range(4))
        trainer.forward_backward(batch, loss)
        return gradients(trainer)

    folder, layout = model(tmp_path, "qwen3"), Parallelism(context=2)
    split = on_ranks(layout, lambda: work(parallelism=layout))
    torch.testing.assert_close(split, work(), atol=1e-5, rtol=0)


def test_recomputation(tmp_path):
    assert_same_as_one_process(model(tmp_path, "qwen3"), DENSE["tp2-pp2-sp"], recompute=True)


def test_bfloat16_on_several_ranks_resumes_exactly_and_stays_near_float32(tmp_path):
    folder, layout = model(tmp_path, "qwen3"), Parallelism(tensor=2, data=2, sequence=True)

    def work():
        trainers = [make_trainer(folder, ADAM, torch.bfloat16, parallelism=layout) for _ in "ab"]
        train(trainers[0], [0])
        first = gradients(trainers[0])
        trainers[0].save(tmp_path / "saved")
        trainers[1].load(tmp_path / "saved")
        return first, [train(trainer, [1]) for trainer in trainers]

    first, weights = on_ranks(layout, work)
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    exact = one_update(folder)["gradients"]
    flat = [torch.cat([found[name].flatten() for name in exact]) for found in (first, exact)]
    assert torch.cosine_similarity(*flat, dim=0) > 0.99


@pytest.mark.parametrize("layout", ["tp2", "tp2-pp2-sp", "cp2"])
def test_a_critic(tmp_path, layout):
    folder = model(tmp_path, "qwen3")
    assert_same_as_one_process(folder, DENSE[layout], loss=value_loss, critic=True)


@pytest.mark.parametrize(
    ("family", "saved_at", "loaded_at"),
    [
        ("qwen3", "tp2", "pp2-dp2"),
        ("qwen3", "pp2-dp2", "tp2"),
        ("qwen3", "cp2", "dp2"),
        ("qwen3-moe", "ep2-dp4", "ep2-pp2"),
        ("deepseek-v3", "ep2-over-tp2", "pp2"),
        ("qwen3-moe", "experts-tp2", "ep2"),
    ],
)
def test_a_checkpoint_loads_into_another_layout(tmp_path, family, saved_at, loaded_at):
    folder = model(tmp_path, family)
    first, second = ((DENSE | EXPERTS)[layout] for layout in (saved_at, loaded_at))

    def begin():
        trainer = make_trainer(folder, ADAM, parallelism=first)
        train(trainer, [0, 1], lr=1e-3)
        trainer.save(tmp_path / "saved")
        return dict(trainer.weights())

    def go_on():
        trainer = make_trainer(folder, ADAM, parallelism=second, adam_on_host=True)
        trainer.load(tmp_path / "saved")
        torch.testing.assert_close(dict(trainer.weights()), weights, atol=0, rtol=0)
        trainer.save(tmp_path / "again")
        return train(trainer, [2, 3], lr=1e-3)

    weights = on_ranks(first, begin)
    unbroken = train(make_trainer(folder, ADAM), range(4), lr=1e-3)
    torch.testing.assert_close(on_ranks(second, go_on), unbroken, atol=1e-6, rtol=0)
    for kind in ("weights", "exp_avg", "exp_avg_sq"):
        both = (dict(open_tensors(tmp_path / name / kind)) for name in ("saved", "again"))
        torch.testing.assert_close(*both, atol=0, rtol=0)


class Allocations(TorchDispatchMode):
    """Notes every result's storage. Hooks on saved tensors would replace the trainer's own."""

    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.sizes[StorageWeakRef(result.untyped_storage())] = result.untyped_storage().nbytes()
        return result

    def live_bytes(self):
        return sum(size for storage, size in self.sizes.items() if not storage.expired())


def test_recomputation_keeps_less_for_the_backward_pass(tmp_path, monkeypatch):
    def kept(recompute):
        trainer, live = make_trainer(model(tmp_path, "qwen3"), recompute=recompute), []

        def loss(outputs, columns):
            live.append(allocations.live_bytes())
            return LOSS(outputs, columns)

        trainer.forward_backward(long_batch()[2], LOSS)  # so that zeroing gradients is not counted
        with Allocations() as allocations:
            trainer.forward_backward(long_batch()[2], loss)
        return max(live)

    recomputed, usual = kept(recompute=True), kept(recompute=False)
    monkeypatch.setattr("agentic_rl.trainers.megatron.gpt.rederiving", nullcontext)
    assert 3 * recomputed < usual < 0.95 * kept(recompute=False)
