import pytest
import torch

from agentic_rl.core.parallelism import Parallelism
from agentic_rl.trainers.config import TrainerConfig
from agentic_rl.trainers.dry_run.job import as_batch
from agentic_rl.trainers.dry_run.process import dry_run
from tests.support.batches import train
from tests.support.local import make_trainer
from tests.support.true_size import groups, make_job, save_config


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_updates_are_the_same_through_many_buckets(tiny, monkeypatch, dtype):
    folder, keys = tiny("qwen3-moe"), {"weight_decay": 0.1}
    expected = train(make_trainer(folder, keys, dtype), range(3))
    monkeypatch.setattr("agentic_rl.trainers.megatron.host_adam._BUCKET_VALUES", 1024)
    found = train(make_trainer(folder, keys, dtype, adam_on_host=True), range(3))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.slow
def test_the_dry_run_counts_twelve_bytes_a_parameter_on_the_host(tmp_path):
    folder, layout = save_config(tmp_path, "qwen3-8b", num_hidden_layers=1), Parallelism(data=2)
    usual, on_host = (
        dry_run(make_job(folder, as_batch(groups(2, 1, 64, 8)), parallelism=layout, **keys))[0]
        for keys in ({}, {"adam_on_host": True})
    )
    moved = 12 * (2 * 151936 + 2 * 4096 + 2 * 1024 + 3 * 12288) * 4096 / 2
    assert usual.state_bytes - on_host.state_bytes == pytest.approx(moved, rel=1e-3)
    for phase, more in (("train", moved), ("rollout", 0)):  # the usual one is offloaded then
        added = on_host.phases[phase].host_bytes - usual.phases[phase].host_bytes
        assert added == pytest.approx(more + 2**27, abs=2**24)  # with the bucket


def test_the_hf_trainer_refuses_it():
    keys = TrainerConfig.model_construct(backend="hf", adam_on_host=True)
    assert list(keys.conflicts()) == ["trainer.adam_on_host needs trainer.backend: megatron"]
