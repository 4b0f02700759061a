"""What an agent can say about a call, and about its episode."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest

from agentic_rl.agents.function import FunctionRunner
from agentic_rl.loop.episode_json import from_json
from agentic_rl.testing import ScriptedModel
from tests.support.episodes import as_line
from tests.support.scripted import group_request, scripted_policy

ASKED = [{"role": "user", "content": "Why?"}]


def run(agent, replies="Because."):
    return asyncio.run(ScriptedModel(replies).run(agent, {}))


def test_the_latest_logged_figure_is_a_metric_and_wins_over_our_count():
    async def agent(task, chat):
        chat.log(depth=3, tool_calls=-2, malformed_calls=7, self=np.float32(0.5))
        await chat.complete(ASKED, tools=[{"type": "function", "function": {"name": "f"}}])
        chat.log(depth=0, won=np.True_, step=chat.step)
        return chat.malformed_calls

    episode = run(agent)
    figures = {"depth": 0, "tool_calls": -2, "malformed_calls": 7, "self": 0.5, "won": 1, "step": 0}
    assert (episode.metrics, episode.reward) == (figures, 0)
    assert {type(value) for value in episode.metrics.values()} == {float}


@pytest.mark.parametrize("value", ["3", None, [1], float("nan"), np.inf, 1j])
def test_a_logged_figure_must_be_a_finite_number(value):
    async def agent(task, chat):
        chat.log(depth=value)

    assert "chat.log needs a finite number for depth" in run(agent).failure.detail


def saved_and_loaded(episode):
    return from_json(json.loads(as_line(episode)))


@pytest.mark.parametrize(
    ("cap", "context_tokens", "status"),
    [(2, 512, "ok"), (None, 512, "truncated"), (9, 0, "truncated")],
)
def test_only_a_cut_that_the_agent_did_not_ask_for_truncates(cap, context_tokens, status):
    async def agent(task, chat):
        return (await chat.complete(ASKED, max_new_tokens=cap)).finish_reason == "length"

    policy = scripted_policy([70, 71])
    prompt = policy.codec.encode(policy.template.render(ASKED, []), continues=False)
    policy = replace(policy, context_tokens=context_tokens or len(prompt) + 2)
    [group] = asyncio.run(FunctionRunner(agent, policy, 60, 1).run([group_request(size=1)]))
    [episode] = group.episodes
    assert (episode.reward, episode.status, saved_and_loaded(episode).status) == (1, status, status)
    assert "has_own_cap" not in as_line(episode)
    assert "constraint" not in as_line(episode)


@pytest.mark.parametrize(
    ("trains", "shown"), [((True, False), "0"), ((False, True, False), "1"), ((False, False), "1")]
)
def test_a_side_call_is_shown_only_if_there_is_no_other(trains, shown):
    async def agent(task, chat):
        for train in trains:
            await chat.complete(ASKED, train=train)
        return 0

    episode = run(agent, ["0", "1", "2"])
    assert episode.messages == [*ASKED, {"role": "assistant", "content": shown}]
    assert tuple(turn.train for turn in episode.turns) == trains
