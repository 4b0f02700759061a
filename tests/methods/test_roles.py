"""Each role's baseline, against values worked by hand."""

import asyncio
from dataclasses import replace

import pytest
import torch

from agentic_rl.core.episode import Group
from agentic_rl.core.model import Pass, Roles, ValueOutputs
from agentic_rl.errors import UserError
from agentic_rl.loop.guards import BeforeUpdateError, Guards
from agentic_rl.loop.metrics import evaluation_metrics, rollout_metrics
from agentic_rl.methods.multi_model import MultiModel
from tests.algorithms.test_estimates import Fixed
from tests.methods.test_base import trained
from tests.support.episodes import episode, failed, turn
from tests.support.jobs import make_method


def played(models=(), logprob=0.0, **rewards):
    """An episode with one token for each role. Those in `models` have a model of their own."""
    one = turn([3], [4], logprobs=[logprob])
    turns = [replace(one, role=r, model=r if r in models else "policy") for r in rewards]
    return episode(*turns, reward=next(iter(rewards.values())), role_rewards=rewards)


def test_opposite_rewards_do_not_cancel():
    group = [played(a=1, b=-1), failed(), played(a=0, b=0), played(b=4)]
    assert trained("dr_grpo", group) == [{0: [0.5], 1: [-2]}, {}, {0: [-0.5], 1: [-1]}, {0: [3]}]


def test_a_shared_reward_is_compared_among_the_episodes_that_have_the_role():
    group = [played(a=1, b=1), played(a=3, b=3), played(a=8)]
    group = [replace(each, role_rewards={}) for each in group]
    assert trained("dr_grpo", group) == [{0: [-3], 1: [-1]}, {0: [-1], 1: [1]}, {0: [4]}]


def test_a_group_is_kept_for_any_role_with_a_signal_and_the_other_roles_are_dropped():
    idle, half = [played(a=1, b=0)] * 2, [played(a=1, b=0), played(a=1, b=2)]
    method = make_method("dr_grpo", None, {"max_draws": 2, "entropy_coef": 0.1})
    assert [method.wants(Group(group)) for group in (idle, half)] == [False, True]
    keys = {"max_draws": 2, "entropy_coef": 0.1}  # so a row without an advantage would be trained
    assert trained("dr_grpo", idle, half, algorithm=keys) == [{}, {}, {1: [-1]}, {1: [1]}]


class NoValues(Fixed):
    async def score(self, batch):
        return Pass(ValueOutputs(torch.zeros(len(batch.columns.episode))), 0)

    async def forward_backward(self, batch, loss):
        return await self.score(batch)


@pytest.mark.parametrize(
    ("name", "size"), [("reinforce_pp", 0.5**0.5), ("reinforce_pp_baseline", 0.5**0.5), ("ppo", 1)]
)
def test_a_steps_returns_are_standardised_within_each_role(name, size):
    group = Group([played(a=11, b=-10), played(a=10, b=-50)])
    roles = Roles({"policy": Fixed(), "critic": NoValues()})
    found = asyncio.run(make_method(name).learn([group], roles)).advantages
    values = [found.of_episode(n)[role][0] for n in (0, 1) for role in (0, 1)]
    assert values == pytest.approx([size, size, -size, -size], abs=1e-4)


class Summing(Fixed):
    """Its gradient is the weighted sum of the advantages, times each token's turn number."""

    total = 0.0

    async def forward_backward(self, batch, loss):
        columns = batch.columns
        self.total += float((columns.advantages.abs() * (1 + columns.turn)) @ columns.loss_weights)
        return await self.score(batch)

    async def step(self, lr, denominator=1.0):
        self.total /= denominator
        return 0.0


def several(guards=None):
    methods = {name: make_method("dr_grpo", None, {"max_draws": 2}) for name in ("policy", "c")}
    roles = Roles({"policy": Summing(), "roles.c": Summing()})
    return MultiModel(methods, guards.after_update if guards else lambda *_: None), roles


def test_a_streamed_step_gives_each_role_and_model_the_whole_steps_update():
    groups = [
        Group([played("c", a=1, b=0, c=5), failed(), played("c", a=0, b=4, c=3)]),
        Group([played("c", a=1, c=1), played("c", a=1, c=9)]),
        Group([played("c", b=7, a=2), played("c", a=0)]),
    ]

    def learned(*parts):
        algorithm, roles = several()
        for places in parts:
            asyncio.run(algorithm.accumulate({place: groups[place] for place in places}, roles))
        found = asyncio.run(algorithm.learn(groups, roles))
        advantages = [
            {t: v[0] for t, v in found.advantages.of_episode(n).items()} for n in range(7)
        ]
        return advantages, pytest.approx([model.total for model in roles.values()]), found.metrics

    advantages, totals, metrics = learned()
    assert advantages == [
        *({0: 0.5, 1: -2, 2: 1}, {}, {0: -0.5, 1: 2, 2: -1}),
        *({1: -4}, {1: 4}, {1: 1}, {0: -1}),
    ]
    assert learned([2], [1, 0])[:2] == (advantages, totals.expected)
    counts = ("tokens/trained", "models/c/tokens/trained", "episodes/untrained")
    assert [metrics[key] for key in counts] == [6, 4, 0]


def test_a_second_models_gap_stops_the_run_and_the_updated_policy_is_not_saved():
    algorithm, roles = several(Guards(make_method("grpo").config.guards))
    group = Group([played("c", -1.0, a=n, c=n) for n in (0, 1)])
    with pytest.raises(UserError, match=r"step 1 for roles\.models\.c, sampler and") as stop:
        asyncio.run(algorithm.learn([group], roles))
    assert not isinstance(stop.value, BeforeUpdateError)


def test_a_method_that_takes_no_roles_says_so():
    with pytest.raises(UserError, match=r"tempo learns from one conversation.* named a"):
        trained("tempo", [played(a=1), played(a=0)])


def test_roles_rewards_that_were_taken_for_parts_stop_the_run():
    summed = episode(reward_parts={"policy": 1, "b": 0})
    with pytest.raises(UserError, match="never named the role b"):
        trained("grpo", [played(policy=1, b=0), summed])


def test_each_role_has_its_figures():
    groups = [Group([played(a=1, b=-1), played(a=1, b=-3), failed()]), Group([played(a=4)])]
    training, held_out = rollout_metrics(groups), evaluation_metrics(groups)
    assert {k.removeprefix("roles/"): v for k, v in training.items() if k.startswith("roles/")} == {
        **{"a/episodes": 3, "a/turns": 3, "a/sampled_tokens": 3, "a/reward": 2},
        **{"b/episodes": 2, "b/turns": 2, "b/sampled_tokens": 2, "b/reward": -2},
        **{"a/groups_without_signal": 2, "b/groups_without_signal": 1},
    }
    assert (training["groups/without_signal"], training["episodes/forked"]) == (1, 0)
    assert [held_out[f"eval/roles/{role}/reward"] for role in "ab"] == [6 / 4, -7 / 3]
    assert not [key for key in rollout_metrics([Group([episode()])]) if "roles" in key]
