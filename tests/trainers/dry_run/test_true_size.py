"""What the real trainers do with published models and long episodes."""

import numpy as np
import pytest

from agentic_rl.algorithms.losses import Divergence, PolicyLoss
from agentic_rl.core.batch import Row
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.core.prefix import PrefixTree
from agentic_rl.models.config import ModelSpec
from agentic_rl.trainers.dry_run.job import as_batch
from agentic_rl.trainers.dry_run.process import dry_run
from tests.support.true_size import GIB, groups, make_job, save_config

pytestmark = pytest.mark.slow
ONE_NODE = Parallelism(tensor=2, data=4, sequence=True)  # as in configs/ascend/qwen2.5-7b.yaml


def thinking_episodes(count, turns=50, kept=640, reasoning=460):
    """The template drops each turn's reasoning from the history, so each turn is a branch."""
    tree, rows = PrefixTree(), []
    for episode in range(count):
        history = tree.empty
        for _ in range(turns):
            history = tree.extend(history, np.full(kept, episode))
            path = tree.extend(history, np.full(reasoning, count))
            rows.append(Row(path, np.arange(history.length, path.length)))
    return rows


# The rows for four data-parallel ranks, and the tokens of their forest.
WORKLOADS = {
    "8k prompt": (lambda: groups(4, 8, 8000, 500), 4 * (8000 + 8 * 499)),
    "20k prompt": (lambda: groups(4, 8, 20000, 500), 4 * (20000 + 8 * 499)),
    "50 turns": (lambda: thinking_episodes(4), 4 * 50 * (640 + 459)),
}


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("model", ["qwen2.5-7b", "qwen3-8b"])
def test_long_episodes_share_their_prefixes_and_fit(tmp_path, model, workload):
    rows, forest = WORKLOADS[workload]
    job = make_job(save_config(tmp_path, model), as_batch(rows()), parallelism=ONE_NODE)
    [report] = dry_run(job)
    peak = report.phases["train"].device_bytes
    print(f"{model}, {workload}: {report.computed_tokens / forest:.2f}x, {peak / GIB:.1f} GiB")
    assert forest <= report.computed_tokens <= 1.3 * forest
    assert peak <= job.room_bytes


@pytest.mark.parametrize("backend", ["megatron", "hf"])
def test_a_teachers_memory_does_not_grow_with_the_batch(tmp_path, backend):
    folder = save_config(tmp_path, "qwen2.5-7b", num_hidden_layers=1, vocab_size=8192)

    def peaks(count):
        job = make_job(
            folder,
            as_batch(groups(count, 4, 100, 2000), with_teacher=True),
            backend=backend,
            models={"reference": ModelSpec()},
            job={"losses": {"policy": PolicyLoss(Divergence())}},
        )
        train = dry_run(job)[0].phases["train"]
        return train.device_bytes, train.host_bytes

    (device, host), (more_device, more_host) = peaks(4), peaks(24)
    hidden_states = 20 * 4 * 2000 * 3584 * 2  # of the rows that were added
    assert more_device - device < hidden_states / 1000
    assert more_host - host < hidden_states / 20  # the batch's own columns do grow


def test_a_micro_batch_launches_no_more_with_more_experts(tmp_path):
    def operators(experts, rows):
        folder = save_config(tmp_path, "qwen3-30b-a3b", num_hidden_layers=1, num_experts=experts)
        batch, layout = as_batch(groups(2 * rows, 1, 1023, 1)), Parallelism(data=2, expert=2)
        [report] = dry_run(make_job(folder, batch, parallelism=layout, micro_batch_tokens=1024))
        return report.phases["train"].operators

    # The difference leaves out Adam's step, which has some for each parameter.
    few, many = (operators(experts, 2) - operators(experts, 1) for experts in (16, 128))
    print(few.total(), many.total())
    assert few["_grouped_mm"] == 6
    assert few == many
    assert few.total() <= 470


@pytest.mark.parametrize("layout", [Parallelism(), Parallelism(tensor=2, sequence=True)])
def test_no_activation_outlives_a_step(tmp_path, layout):
    folder = save_config(tmp_path, "qwen3-30b-a3b", num_hidden_layers=2, num_experts=8)
    batch = as_batch(groups(1, 1, 32000, 1))
    [report] = dry_run(make_job(folder, batch, parallelism=layout, recompute=True))
    assert report.phases["rollout"].device_bytes < 2**20
