from types import SimpleNamespace

import pytest

from agentic_rl.algorithms.advantages import centred, leave_one_out, standardised
from agentic_rl.core.episode import Episode, Group
from agentic_rl.core.rewards import describe_reward
from agentic_rl.methods.training_free.review import Stages
from tests.support.jobs import make_method


def group(rewards):
    return Group([Episode({}, 0, [], reward) for reward in rewards])


def is_instructive(group):
    stages = SimpleNamespace(settings=SimpleNamespace(graded=True))
    return Stages.is_instructive(stages, group.episodes, group)


@pytest.mark.parametrize(
    "rewards", [[0.1 + 0.2, 0.3], [0.1 + 0.2 - 0.3, 0.0], [1e6 * (0.1 + 0.2), 1e6 * 0.3]]
)
def test_rounding_is_no_signal(rewards):
    assert rewards[0] != rewards[1]
    assert centred(rewards) == standardised(rewards) == leave_one_out(rewards) == [0, 0]
    assert not make_method("dapo").wants(group(rewards))
    assert not is_instructive(group(rewards))


@pytest.mark.parametrize("rewards", [[1e-9, 2e-9], [1.0, 1.00000001], [1e9, 1e9 + 1]])
def test_a_small_difference_is_a_signal(rewards):
    assert standardised(rewards)[0] < 0 < standardised(rewards)[1]
    assert make_method("dapo").wants(group(rewards))
    assert is_instructive(group(rewards))


def test_a_printed_score_shows_its_failures_and_an_older_run_counts_them():
    old = {"eval/reward": 1.0, "eval/episodes": 4, "eval/failed": 1}
    new = old | {"eval/reward": 0.75, "eval/miss_reward": 0.0}
    for row in (old, new):
        assert describe_reward(row, "eval/reward") == "0.750 (1 of 4 failed, counted as misses)"
    assert describe_reward(old | {"eval/failed": 0}, "eval/reward") == "1.000"
    step = {"reward/mean": 0.5, "episodes/total": 8, "episodes/failed": 2}
    assert describe_reward(step, "reward/mean") == "0.500 (2 of 8 failed, left out)"
