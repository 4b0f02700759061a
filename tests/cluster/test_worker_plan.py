import pytest

from agentic_rl.cluster.worker_plan import WorkerPlan
from agentic_rl.samplers.config import RolloutConfig


@pytest.mark.parametrize(
    ("keys", "step", "evaluation", "staleness", "workers"),
    [
        ({}, 32, 60, 0, 1),
        ({}, 0, 0, 0, 1),
        ({}, 4096, 1319, 0, 16),
        ({}, 4096, 0, 2, 48),
        ({}, 256, 1024, 1, 5),
        ({"max_episodes_per_worker": 1024}, 4096, 0, 0, 4),
        ({"max_episodes_per_worker": 8}, 4096, 0, 0, 1),
        ({"max_episodes_per_worker": 8, "workers": 3}, 4096, 0, 0, 3),
    ],
)
def test_there_is_room_for_all_that_can_be_under_way(keys, step, evaluation, staleness, workers):
    assert WorkerPlan.of(RolloutConfig(**keys), step, evaluation, staleness).count == workers


def test_workers_are_spread_by_cores_which_bound_only_an_automatic_count():
    assert WorkerPlan(8, is_automatic=True).spread([60, 20]).count(0) == 6
    assert sorted(WorkerPlan(8, is_automatic=True).spread([2, 1])) == [0, 0, 1]
    assert len(WorkerPlan(8).spread([2, 1])) == 8


def test_each_of_the_agents_own_nodes_gets_a_worker():
    assert WorkerPlan(1, is_automatic=True).spread([64, 8, 8], on_every_node=True) == [0, 1, 2]
    assert WorkerPlan(1).spread([64, 8, 8], on_every_node=True) == [0]
