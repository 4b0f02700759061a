import pytest

from agentic_rl.algorithms.advantages import group_advantages


def test_by_hand():
    rewards = [1.0, 0.0, 0.0, 0.0]  # mean 0.25, sample standard deviation 0.5
    assert group_advantages(rewards, divide_by_std=False) == [0.75, -0.25, -0.25, -0.25]
    scaled = group_advantages(rewards, divide_by_std=True)
    assert scaled == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)


@pytest.mark.parametrize("rewards", [[], [0.3], [0.1] * 3])
def test_equal_rewards_give_exactly_zero(rewards):
    assert group_advantages(rewards, divide_by_std=True) == [0.0] * len(rewards)
