"""Each method's advantages, against values worked by hand."""

import asyncio
from dataclasses import asdict, replace

import pytest
import torch

from agentic_rl.core.episode import Group
from agentic_rl.core.model import Pass, Roles, TokenOutputs
from agentic_rl.methods.tempo.agent import Report, Verdict
from tests.support.episodes import episode, turn
from tests.support.jobs import make_method
from tests.support.scripted import scripted_policy


class Fixed:
    """A model that gives these log-probs, and keeps the advantages that it is trained on."""

    def __init__(self, *logprobs):
        self.logprobs, self.advantages = torch.tensor(logprobs or [0.0]), None

    async def score(self, batch):
        self.seen, zeros = batch, torch.zeros(len(batch.columns.episode))
        return Pass(TokenOutputs(zeros + self.logprobs, zeros), 0)

    async def forward_backward(self, batch, loss):
        self.advantages = batch.columns.advantages.tolist()
        return await self.score(batch)

    async def step(self, lr):
        return 0.0


def method_of(name, sections=None, **keys):
    keys |= {"entropy_coef": 1e-9}  # so no row is skipped
    return make_method(name, scripted_policy(), keys, **sections or {})


def advantages(method, *groups, policy=None, **roles):
    policy = policy or Fixed()
    asyncio.run(method.learn(list(map(Group, groups)), Roles({"policy": policy, **roles})))
    return policy.advantages and pytest.approx(policy.advantages, abs=1e-4)


def of_length(length, reward):
    return episode(turn([3], [4] * length, logprobs=[0.0] * length), reward=reward)


def standardised(values):
    values = torch.tensor(values)
    return ((values - values.mean()) / values.std()).tolist()


def test_reinforce_pp_carries_the_return_across_a_tool_and_takes_kl_from_each_token():
    called = episode(turn([3], [4]), turn([9, 9], [5], parent=0), reward=1.0)
    method = method_of("reinforce_pp", gamma=0.5, kl_coef=0.1)
    found = advantages(method, [called], [of_length(1, 0.0)], reference=Fixed(-1.0, -2.0, 1.0))
    assert standardised([-0.1 + 0.5 * 0.8, 0.8, 0.1]) == found


def test_reinforce_pp_with_a_baseline():
    groups = [of_length(2, 1.0), of_length(1, 0.0)], [of_length(1, 5.0), of_length(1, 5.0)]
    found = advantages(method_of("reinforce_pp_baseline"), *groups)
    assert standardised([0.5, 0.5, -0.5, 0, 0]) == found


def test_kl_in_the_reward_comes_off_an_episodes_total():
    method = method_of("grpo", divide_by_std=False, kl_coef=0.1, kl_in="reward")
    found = advantages(
        method, [of_length(2, 1.0), of_length(1, 0.0)], reference=Fixed(-1.0, -2.0, -1.0)
    )
    assert found == [0.4, 0.4, -0.4]


def test_dapo_filters_on_raw_rewards_and_learns_from_shaped_ones():
    rollout = {"rollout": {"max_new_tokens": 4}}
    method = method_of("dapo", rollout, divide_by_std=False, overlong_share=0.5)
    all_right, mixed = (
        [of_length(1, 1.0), of_length(4, 1.0)],
        [of_length(3, 1.0), of_length(1, -1.0)],
    )
    assert advantages(method, all_right, mixed) == [0.75, 0.75, 0.75, -0.75]
    assert advantages(method, all_right) is None


def test_opd_is_the_named_teachers_gain_on_each_token_whatever_the_reward():
    sampled = episode(turn([3], [4, 5], logprobs=[-1.0, -3.0]), reward=9.0)
    method = method_of("opd", {"distillation": {"teachers": {"a": "x", "b": "y"}, "teacher": "b"}})
    teachers = {"distillation.teachers.a": Fixed(), "distillation.teachers.b": Fixed(-2.0, -0.5)}
    assert advantages(method, [sampled], **teachers) == [-1, 2.5]


def agent_opsd(**keys):
    method = method_of("agent_opsd", {"distillation": {"hint": "unused", **keys}})
    method.hinted = lambda experience: experience.batch  # these turns had no chat template
    return method


def test_agent_opsds_check_values():
    assert agent_opsd().credit(1.0, 0.5, [1, -0.5, 0.2]).tolist() == pytest.approx(
        [1.1, 0.9, 0.9935], abs=1e-4
    )
    assert agent_opsd(turn_mix=0).credit(-2.0, 0.5, [1, -0.5, 0.2]).tolist() == [-2] * 3


def test_agent_opsd_sums_a_turns_tokens():
    first = turn([3], [4, 4], logprobs=[-0.25, -0.75])
    won = episode(first, turn([3], [4], 0, logprobs=[0.5]), turn([3], [4], 1, logprobs=[-0.2]))
    method = agent_opsd()
    scale = 0.5 / 0.5001
    expected = [scale * share for share in (1.1, 1.1, 0.9, 0.9935, -1)]
    assert advantages(method, [won, of_length(1, 0.0)]) == expected


def tempo(warmup_steps):
    keys = {"max_return": 2.0, "stored_states": 4, "warmup_steps": warmup_steps}
    return method_of("tempo", {"tempo": keys, "rollout": {"group_size": 3}})


def segment(reward, *verdicts, end=None):
    turns = [turn([3], [4]) for _ in range(1 + len(verdicts))]
    return episode(*turns, reward=reward, notes={"tempo": asdict(Report(list(verdicts), end))})


def test_tempo_trains_actor_and_critic_against_the_same_target():
    rewards, values = [1.0, 0.5, 0.0], [0.5, 0.9, None]
    group = [
        segment(r, Verdict(1, v), end={"n": r} if r else None)
        for r, v in zip(rewards, values, strict=True)
    ]
    method = tempo(warmup_steps=0)
    assert advantages(method, group) == [0.5, 0.4, 0, 0.2, -0.5, -0.6]  # critic: 0, -0.2 and -1
    assert [saved["state"] for saved in method.states] == [{"n": 1.0}, {"n": 0.5}]


def test_tempos_warm_up_trains_only_the_critic_on_the_outcome():
    verdicts = [Verdict(1, 1.0, 1, outcome=1.0), Verdict(2, 0.0, 1, outcome=1.0)]
    lost = segment(0.0, *(replace(verdict, outcome=0.0) for verdict in verdicts))
    assert advantages(tempo(1), [segment(1.0, *verdicts), lost]) == [0, 0.25, -0.25, 0, -0.25, 0.25]


def test_tempos_store_keeps_the_newest_and_leaves_room_for_new_games():
    method = tempo(warmup_steps=0)
    advantages(method, [segment(number / 9, end={"n": number}) for number in range(9)])
    states = [method.prepare({})["tempo"]["state"] for _ in range(4)]
    assert (states[3], len({state["n"] for state in states[:3]} & {5, 6, 7, 8})) == (None, 3)
    assert len(method.states) == 4
