"""An episode's roles: who answers, what is recorded, and whose reward is whose."""

import asyncio
import json
from dataclasses import replace

import pytest

from agentic_rl.agents.episode_roles import OtherModels
from agentic_rl.agents.function import FunctionRunner
from agentic_rl.agents.group_reward import GroupReward
from agentic_rl.agents.loops import Game, play
from agentic_rl.agents.roles_config import RolesConfig
from agentic_rl.core.episode import Group, grade_overflows
from agentic_rl.errors import ProcessDiedError, UserError
from agentic_rl.loop.episode_json import as_bytes, for_driver, from_json
from agentic_rl.reward_model.config import RewardModelConfig
from agentic_rl.reward_model.model import cases_of
from tests.support import remote
from tests.support.reference import prompt_of
from tests.support.scripted import group_request, scripted_policy
from tests.support.services import completion, service

HI = [{"role": "user", "content": "hi"}]


def run(agent, policy=None, size=1, models=None, **config):
    others = OtherModels(
        RolesConfig(**config, models={n: k for n, (k, _) in (models or {}).items()})
    )
    others = replace(others, models={n: model for n, (_, model) in (models or {}).items()})
    runner = FunctionRunner(agent, policy or scripted_policy(), 60, 1, others=others)
    return asyncio.run(runner.run([group_request(size=size)]))[0].episodes


def returning(reward):
    async def agent(task, chat):
        await chat.complete(HI, role="solver")
        await chat.complete(HI, role="checker")
        return reward

    return agent


@pytest.mark.parametrize(
    ("returned", "reward", "parts", "roles"),
    [
        ({"checker": -1, "solver": 1}, 1, {}, {"solver": 1, "checker": -1}),
        (0.5, 0.5, {}, {}),
        ({"right": 1, "short": 2}, 3, {"right": 1, "short": 2}, {}),
    ],
)
def test_a_dict_of_roles_is_not_added_up(returned, reward, parts, roles):
    [episode] = run(returning(returned))
    assert (episode.reward, episode.reward_parts, episode.role_rewards) == (reward, parts, roles)
    assert episode.roles == ["solver", "checker"]


@pytest.mark.parametrize(
    ("returned", "said"),
    [
        ({"solver": 1}, "has none for the role 'checker'"),
        ({"solver": 1, "checker": 0, "short": 1}, "no call named the role 'short'"),
        ({"solver": 1, "checker": float("nan")}, "finite"),
    ],
)
def test_a_reward_that_leaves_a_doubt_fails_the_episode(returned, said):
    assert said in run(returning(returned))[0].failure.detail


def test_a_listed_role_may_stay_silent_and_an_unlisted_one_is_refused():
    roles = dict.fromkeys(("solver", "checker", "judge"), "policy")
    [episode] = run(returning({"solver": 1, "checker": 0, "judge": 2}), played_by=roles)
    assert episode.role_rewards["judge"] == 2
    [episode] = run(returning(1), played_by={"solver": "policy", "chequer": "policy"})
    assert "no role checker, only solver, chequer" in episode.failure.detail


@pytest.mark.parametrize("role", ["", "a/b", "a.b", 3, "é"])
def test_a_role_has_a_plain_name(role):
    async def agent(task, chat):
        await chat.complete(HI, role=role)

    assert "a role should be a letter" in run(agent)[0].failure.detail


def test_each_role_goes_on_from_its_own_ids_and_survives_saving():
    async def agent(task, chat):
        talks = {role: [{"role": "user", "content": f"{role} " * 40}] for role in ("a", "b")}
        for step in range(3):
            for role, messages in talks.items():
                reply = await chat.complete(messages, role=role)
                chat.credit(step if role == "a" else -step)
                messages += [reply.message if step else HI[0], *HI]  # the first is dropped: a fork
        return {"a": 3, "b": -3}

    policy, other = scripted_policy("hello"), scripted_policy("there")
    models = {"b": ({"path": "m", "train": True}, other)}
    [episode] = run(agent, policy, models=models, played_by={"a": "policy"})

    expected = [("a", "policy", r) for r in (0, 1, 2)] + [("b", "b", r) for r in (0, -1, -2)]
    asked = [request.prompt_ids for model in (policy, other) for request in model.sampler.requests]
    for own in (episode, from_json(json.loads(as_bytes(for_driver(episode))))):
        assert [(turn.role, turn.model, turn.reward) for turn in own.turns] == expected
        assert [turn.parent for turn in own.turns] == [None, None, 1, None, None, 4]
        assert [prompt_of(own.turns, index) for index in range(6)] == asked
        assert own.role_rewards == {"a": 3, "b": -3}
    assert json.loads(as_bytes(episode))["format_version"] == 3
    assert policy.sampler.requests[0].seed != other.sampler.requests[0].seed


def test_a_frozen_model_and_an_api_answer_and_are_not_trained():
    async def agent(task, chat):
        said = [(await chat.complete(HI, role=role)).text for role in ("user", "judge", None)]
        chat.as_role("user").log(heard=said == ["from afar", "cold", "hello"])
        return {"policy": 1, "user": 0}

    with service(lambda _: completion("from afar")) as (url, _):
        models = {
            "user": ({"path": "m", "base_url": url}, remote.policy(url)),
            "judge": ({"path": "m"}, scripted_policy("cold")),
        }
        [episode] = run(agent, models=models)
    found = [(turn.role, turn.train, turn.version) for turn in episode.turns]
    assert found == [("policy", True, 3), ("user", False, None), ("judge", False, None)]
    assert (episode.reward, episode.messages[-1]["content"]) == (1, "hello")
    assert episode.metrics == {"heard": 1, "prompt_tokens": 10, "completion_tokens": 2}


def test_a_roles_sampler_error_counts_even_if_the_agent_catches_it():
    async def agent(task, chat):
        await chat.complete(HI)
        await asyncio.gather(chat.complete(HI, role="b"), return_exceptions=True)
        return 1

    def broken(error):
        return run(agent, models={"b": ({"path": "m"}, scripted_policy(error))})[0]

    assert broken(OSError("down")).failure.cause == "OSError"
    with pytest.raises(ProcessDiedError):
        broken(ProcessDiedError("sampler", "killed"))


def test_waiting_for_any_roles_model_stops_the_episodes_clock():
    async def agent(task, chat):
        await chat.complete(HI, role="b")
        return chat._dialogue.recording.waiting.starts

    assert run(agent)[0].reward == 1


def test_only_the_role_whose_context_filled_gets_its_lowest_reward():
    rewards = iter([{"solver": 1, "checker": -1}, {"solver": -5, "checker": 2}, None])

    async def agent(task, chat):
        await returning(None)(task, chat)
        if not (reward := next(rewards)):
            await chat.complete([{"role": "user", "content": "long " * 999}], role="checker")
        return reward

    [group] = grade_overflows([Group(run(agent, size=3))])
    assert (group.rewards_of("solver"), group.rewards_of("checker")) == ([1, -5], [-1, 2, -1])


def test_a_group_reward_may_give_each_role_its_own():
    async def rank(task, episodes):
        return [{"solver": n, "checker": e.role_rewards["checker"]} for n, e in enumerate(episodes)]

    async def alike(task, episodes):
        return [7] * len(episodes)

    group = Group(run(returning({"solver": 9, "checker": -1}), size=2))
    ranked, shared = (asyncio.run(GroupReward(own, 60)(group)) for own in (rank, alike))
    assert (ranked.rewards_of("solver"), ranked.rewards_of("checker")) == ([0, 1], [-1, -1])
    assert shared.rewards_of("solver") == shared.rewards_of("checker") == [7, 7]
    with pytest.raises(UserError, match="gives an episode one score"):
        cases_of(group, RewardModelConfig())


LONG = [{"role": "user", "content": "long " * 999}]


def test_the_policys_own_reward_is_no_other_roles():
    async def agent(task, chat):
        await chat.complete(HI)
        await chat.complete(HI, role="checker")
        return {"policy": 1}

    assert "has none for the role 'checker'" in run(agent)[0].failure.detail


def test_a_mistyped_role_fails_the_episode_even_if_the_agent_goes_on():
    async def agent(task, chat):
        await chat.complete(HI)
        await asyncio.gather(chat.complete(HI, role="jugde"), return_exceptions=True)
        return 0

    assert "no role jugde" in run(agent, played_by={"judge": "policy"})[0].failure.detail


def test_a_failure_after_another_roles_reply_is_no_overflow():
    async def agent(task, chat):
        for role, messages in (("a", HI), ("a", LONG), ("b", HI)):
            await chat.complete(messages, role=role)
        raise OSError("the tool is down")

    assert run(agent)[0].failure.cause == "OSError"


def test_a_full_judge_gives_no_empty_verdict():
    async def agent(task, chat):
        for role, messages in ((None, HI), ("judge", HI), ("judge", LONG)):
            await chat.complete(messages, role=role)
        return 1

    [episode] = run(agent, models={"judge": ({"path": "m"}, scripted_policy())})
    assert episode.failed_by_overflow


def test_a_games_reward_goes_to_its_player_and_not_to_a_role_that_it_calls():
    async def agent(task, chat):
        class Env:
            def reset(self, seed):
                return "hi", {}

            async def step(self, action):
                await chat.complete(HI, role="user")
                return "bye", 2.0, True, False, {}

        return await play(chat, Game(Env()))

    [episode] = run(agent)
    assert [(turn.role, turn.reward) for turn in episode.turns] == [("policy", 2), ("user", 0)]
