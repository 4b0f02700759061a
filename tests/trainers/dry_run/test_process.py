import math

import pytest
import torch

from agentic_rl.algorithms.critic import ClippedValueLoss
from agentic_rl.algorithms.losses import PolicyLoss
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.models.config import ModelSpec
from agentic_rl.trainers.dry_run.job import as_batch
from agentic_rl.trainers.dry_run.process import dry_run
from agentic_rl.trainers.flops import parameter_shapes
from tests.support.true_size import GIB, groups, make_job, save_config

pytestmark = pytest.mark.slow
BATCH = as_batch(groups(8, 2, 1000, 500))


def test_offloading_moves_every_roles_state_to_the_host(tmp_path):
    folder = save_config(tmp_path, "qwen3-8b", num_hidden_layers=1)
    sizes = {name: math.prod(shape) for name, shape in parameter_shapes(folder).items()}
    policy = sum(sizes.values())
    critic = policy - sizes["lm_head.weight"]
    job = make_job(
        folder,
        as_batch(groups(1, 2, 10, 5)),
        models={
            "reference": ModelSpec(),
            "critic": ModelSpec(trains=True, is_critic=True),
            "teacher": ModelSpec(str(folder)),
        },
        job={"losses": {"policy": PolicyLoss(), "critic": ClippedValueLoss()}},
    )
    [report] = dry_run(job)
    assert report.phases["train"].device_bytes > 18 * (policy + critic) + 2 * 2 * policy
    assert report.phases["rollout"].device_bytes < 2**20
    on_host = 14 * (policy + critic) + 2 * 2 * policy
    assert report.phases["rollout"].host_bytes == pytest.approx(on_host, rel=1e-3)
    assert report.checkpoint_bytes == pytest.approx(12 * (policy + critic), rel=1e-3)


@pytest.mark.parametrize("virtual", [1, 2])
def test_a_sample_reaches_the_peak_of_the_whole_batch(tmp_path, virtual):
    folder = save_config(tmp_path, "qwen3-8b", num_hidden_layers=4, vocab_size=1024)
    split = Parallelism(pipeline=2, virtual_pipeline=virtual)
    options = {"parallelism": split, "micro_batch_tokens": 2000}
    whole, sample = (
        [stage.phases["train"] for stage in dry_run(make_job(folder, BATCH, job=job, **options))]
        for job in ({}, {"is_sample": True})
    )
    for all_of_it, some in zip(whole, sample, strict=True):
        assert some.device_bytes == pytest.approx(all_of_it.device_bytes, rel=0.01)
        assert some.operators["mm"] <= all_of_it.operators["mm"] / 2
        assert some.collectives["send"] > 0


def test_busy_experts_take_more_memory(tmp_path):
    folder = save_config(tmp_path, "qwen3-30b-a3b", num_hidden_layers=1, vocab_size=1024)
    split, batch = Parallelism(data=32, expert=32), as_batch(groups(1, 1, 8000, 1))
    even, busy = (
        dry_run(make_job(folder, batch, parallelism=split, job=job))[0].phases["train"]
        for job in ({"is_sample": True}, {"is_sample": True, "expert_load": 2.0})
    )
    inputs = 8000 * 8 * 2048 * 2  # of the experts, in an even share
    assert busy.device_bytes - even.device_bytes > inputs
    assert even.collectives["alltoall_base_"] == 6  # tokens, their weights and results, each way


def test_it_can_stop_as_a_full_device_would(tmp_path):
    folder = save_config(tmp_path, "qwen3-8b", num_hidden_layers=1)
    with pytest.raises(torch.OutOfMemoryError):
        dry_run(make_job(folder, BATCH, job={"room_bytes": 25 * GIB, "stops_when_full": True}))
