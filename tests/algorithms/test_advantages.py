import pytest

from agentic_rl.algorithms.advantages import centred, leave_one_out, standardised


def test_by_hand():
    rewards = [1.0, 0.0, 0.0, 0.0]  # mean 0.25, sample standard deviation 0.5
    assert centred(rewards) == [0.75, -0.25, -0.25, -0.25]
    scaled = standardised(rewards)
    assert scaled == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)


@pytest.mark.parametrize("rewards", [[], [0.3], [0.1] * 3])
def test_equal_rewards_give_exactly_zero(rewards):
    assert standardised(rewards) == [0.0] * len(rewards)


def test_leave_one_out():
    assert leave_one_out([1.0, 0.0, 0.5]) == [0.75, -0.75, 0]
    assert leave_one_out([1.0]) == [0]
