"""What a method says that it trained."""

import asyncio

from agentic_rl.algorithms.advantages import centred
from agentic_rl.algorithms.distillation import Opd
from agentic_rl.algorithms.grpo import Grpo
from agentic_rl.algorithms.losses import PolicyLoss
from agentic_rl.algorithms.schedule import LrSchedule
from agentic_rl.algorithms.updates import PolicyUpdates
from agentic_rl.core.episode import Group
from agentic_rl.core.model import Roles
from tests.algorithms.test_estimates import Fixed, of_length
from tests.support.episodes import episode, failed, turn


def trained(kind, *groups, updates=1, **options):
    method = kind(
        PolicyUpdates(PolicyLoss(), updates_per_batch=updates), LrSchedule(1, 9), **options
    )
    learned = asyncio.run(method.learn(list(map(Group, groups)), Roles(Fixed(), Fixed())))
    return [
        {turn: values.tolist() for turn, values in learned.advantages.of_episode(place).items()}
        for place in range(sum(map(len, groups)))
    ]


def test_dropped_groups_failures_and_skipped_rows_keep_their_places_but_are_not_trained():
    equal = [of_length(1, 1.0), of_length(1, 1.0)]
    mixed = [failed(), of_length(2, 1.0), of_length(1, 0.5), of_length(1, 0.0)]
    found = trained(Grpo, equal, mixed, updates=2, advantage=centred, only_mixed_groups=True)
    assert found == [{}, {}, {}, {0: [0.5, 0.5]}, {}, {0: [-0.5]}]


def test_each_token_of_a_forked_episode_has_its_own():
    parents, logprobs = [None, 0, None, 1], [[-1.0, -2.0], [-3.0], [-4.0], [-5.0]]
    turns = (turn([3], [4] * len(p), n, logprobs=p) for n, p in zip(parents, logprobs, strict=True))
    assert trained(Opd, [episode(*turns)]) == [{0: [1, 2], 1: [3], 2: [4], 3: [5]}]


def test_nothing_is_trained_while_the_policy_waits():
    assert trained(Grpo, [of_length(1, 1.0), of_length(1, 0.0)], idle_steps=1) == [{}, {}]
