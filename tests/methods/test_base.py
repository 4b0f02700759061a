"""What a method says that it trained."""

import asyncio
import math
from dataclasses import replace
from itertools import cycle

import pytest

from agentic_rl.core.episode import Group
from agentic_rl.core.model import Roles
from agentic_rl.core.stages import StageSchedule
from agentic_rl.methods.grpo import Grpo
from agentic_rl.methods.staged import Staged
from agentic_rl.models.config import ModelSpec
from tests.algorithms.test_estimates import Fixed, of_length
from tests.support.episodes import episode, failed, turn
from tests.support.jobs import make_method
from tests.support.schemas import constraint


def trained(name, *groups, algorithm=None, **sections):
    method = make_method(name, None, algorithm, **sections)
    roles = Roles({role: Fixed() for role in method.config.models})
    learned = asyncio.run(method.learn(list(map(Group, groups)), roles))
    return [
        {turn: values.tolist() for turn, values in learned.advantages.of_episode(place).items()}
        for place in range(sum(map(len, groups)))
    ]


def test_dropped_groups_failures_and_skipped_rows_keep_their_places_but_are_not_trained():
    equal = [of_length(1, 1.0), of_length(1, 1.0)]
    mixed = [failed(), of_length(2, 1.0), of_length(1, 0.5), of_length(1, 0.0)]
    keys = {"updates_per_batch": 2, "max_draws": 2}
    found = trained("dr_grpo", equal, mixed, algorithm=keys)
    assert found == [{}, {}, {}, {0: [0.5, 0.5]}, {}, {0: [-0.5]}]


def test_each_token_of_a_forked_episode_has_its_own():
    parents, logprobs = [None, 0, None, 1], [[-1.0, -2.0], [-3.0], [-4.0], [-5.0]]
    turns = (turn([3], [4] * len(p), n, logprobs=p) for n, p in zip(parents, logprobs, strict=True))
    assert trained("opd", [episode(*turns)], distillation={"teachers": {"a": "x"}}) == [
        {0: [1, 2], 1: [3], 2: [4], 3: [5]}
    ]


def test_greedy_replies_are_only_imitated_and_an_episode_of_them_is_in_no_baseline():
    greedy, aside = turn([3], [4], temperature=0), replace(turn([3], [5], 0), train=False)
    group = [
        episode(greedy, aside, reward=9.0),
        episode(greedy, aside, turn([3], [6], 1), reward=1.0),
        episode(turn([3], [6]), aside, reward=0.0),
    ]
    assert trained("dr_grpo", group) == [{}, {2: [0.5]}, {0: [-0.5]}]
    assert trained("sft", group) == [{0: [1]}, {0: [1], 2: [1]}, {0: [1]}]


def test_a_step_with_nothing_to_train_makes_no_update_and_says_so():
    method, policy = make_method("grpo"), Stepping(1.0)
    group = Group([episode(turn([3], [4], temperature=0), reward=r) for r in (0.0, 1.0)])
    metrics = asyncio.run(method.learn([group], Roles({"policy": policy}))).metrics
    assert (metrics, policy.rates) == ({"tokens/trained": 0, "episodes/untrained": 2}, [])


class Waiting(Grpo):
    """It has a critic, so the policy waits for `critic.warmup_steps`."""

    @classmethod
    def models(cls, config):
        return super().models(config) | {"critic": ModelSpec(trains=True, is_critic=True)}


WAITING = f"{__name__}:Waiting"


def test_nothing_is_trained_while_the_policy_waits():
    group = [of_length(1, 1.0), of_length(1, 0.0)]
    assert trained(WAITING, group, critic={"warmup_steps": 1}) == [{}, {}]


class Stepping(Fixed):
    """Reports these gradient norms in turn, and keeps each step's learning rate."""

    def __init__(self, *norms):
        super().__init__()
        self.norms, self.rates = cycle(norms), []

    async def step(self, lr):
        self.rates.append(lr)
        return next(self.norms)


def test_a_skipped_update_is_counted_and_spoils_no_other_metric():
    method = make_method("grpo", algorithm={"updates_per_batch": 2})
    groups = [Group([of_length(2, 1.0), of_length(1, 0.0)])]
    metrics = asyncio.run(method.learn(groups, Roles({"policy": Stepping(math.nan, 3.0)}))).metrics
    assert (metrics["policy/skipped_updates"], metrics["policy/grad_norm"]) == (1, 3.0)
    assert metrics["tokens/trained"] == 1
    assert all(map(math.isfinite, metrics.values()))


@pytest.mark.parametrize("scale", [1.0, 1e30])
def test_whitened_advantages_do_not_depend_on_the_scale_of_rewards(scale):
    found = trained("reinforce_pp", [of_length(1, scale), of_length(1, 0.0)])
    assert [each[0][0] for each in found] == pytest.approx([0.5**0.5, -(0.5**0.5)])


@pytest.mark.parametrize(
    ("stage_steps", "expected"),
    [([4, 4], [8, 7, 6, 5, 2, 1]), ([1, 1], [8, 6, 4, 3, 2, 1])],
    ids=["in turn", "alternating"],
)
def test_a_later_stages_warm_up_is_of_its_own_steps_and_the_decay_goes_on(stage_steps, expected):
    policy, keys = Stepping(1.0), {"run": {"steps": 8}, "critic": {"warmup_steps": 2}}
    first = make_method("grpo", trainer={"lr": 8, "lr_schedule": "linear"}, **keys)
    second = make_method(WAITING, trainer={"lr": 6, "lr_schedule": "linear"}, **keys)
    staged = Staged([first, second], StageSchedule(stage_steps))
    for _ in range(8):
        asyncio.run(
            staged.learn([Group([of_length(1, 1.0), of_length(1, 0.0)])], Roles({"policy": policy}))
        )
    assert policy.rates == pytest.approx(expected)


@pytest.mark.parametrize(("name", "is_masked"), [("sft", False), ("grpo", True)])
def test_only_imitation_scores_a_reply_without_its_schema(name, is_masked):
    class Noting(Fixed):
        async def forward_backward(self, batch, *others):
            rows.extend(batch.rows)
            return await super().forward_backward(batch, *others)

    rows, free = [], turn([3], [4], logprobs=[0.0])
    bound = replace(free, settings=replace(free.settings, constraint=constraint()))
    group = Group([episode(bound, reward=reward) for reward in (0.0, 1.0)])
    asyncio.run(make_method(name).learn([group], Roles({"policy": Noting()})))
    assert [bool(row.constrained) for row in rows] == [is_masked] * 2
