import random
from dataclasses import replace

import pytest
import torch

from agentic_rl.algorithms.advantages import centred, gae, leave_one_out, standardised
from agentic_rl.batching.rows import to_batch
from tests.support.episodes import episode, turn


def estimate(episodes, values, gamma, lambdas):
    columns = to_batch(episodes).with_columns(old_values=torch.tensor(values)).columns
    rewards = torch.tensor([member.reward for member in episodes])
    return gae(columns, rewards, gamma, torch.tensor(lambdas)).tolist()


@pytest.mark.parametrize("tool_output", [[], [9] * 50])
def test_by_hand_whatever_the_tools_say(tool_output):
    first = episode(turn([1], [2, 3]), turn(tool_output, [4], parent=0), reward=1.0)
    advantages = estimate([first, episode(reward=0.0)], [0.5, 0.6, 0.8, 100.0], 1.0, [0.95, 0.95])
    assert advantages == pytest.approx([0.4705, 0.39, 0.2, -100.0])


def test_a_turns_reward_is_not_owed_to_later_tokens():
    early = replace(turn([1], [2, 3]), reward=0.25)
    member = episode(early, turn([9], [4], parent=0), reward=1.0)
    assert estimate([member], [0.0] * 3, 0.5, [1.0]) == pytest.approx([0.3125, 0.625, 0.75])


def test_a_forked_episode_is_one_chain_in_the_order_of_its_turns():
    forked = episode(turn([1], [2]), turn([5], [6]), turn([3], [4], parent=0), reward=1.0)
    # The rows hold turn 1, then turns 0 and 2.
    assert estimate([forked], [0.6, 0.5, 0.8], 1.0, [0.95]) == pytest.approx([0.39, 0.4705, 0.2])


def test_equals_the_plain_recursion():
    rng = random.Random(0)
    lengths, lambdas, gamma = [1, 70, 8, 33], [0.9, 1.0, 0.0, 0.5], 0.97
    episodes = [episode(turn([1], [2] * length), reward=rng.random()) for length in lengths]
    values = [[rng.random() for _ in range(length)] for length in lengths]
    expected = []
    for member, own, lam in zip(episodes, values, lambdas, strict=True):
        backwards = [member.reward - own[-1]]
        for j in reversed(range(len(own) - 1)):
            backwards.append(gamma * own[j + 1] - own[j] + gamma * lam * backwards[-1])
        expected += reversed(backwards)
    flat = [value for own in values for value in own]
    assert estimate(episodes, flat, gamma, lambdas) == pytest.approx(expected, abs=1e-6)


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
