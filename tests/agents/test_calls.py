"""What an agent can say about a call, and about its episode."""

import asyncio

import numpy as np
import pytest

from agentic_rl.testing import ScriptedModel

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
