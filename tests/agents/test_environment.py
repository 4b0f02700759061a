import asyncio
import itertools

import pytest

from agentic_rl import Game, play
from agentic_rl.testing import ScriptedModel


class Walk:
    def reset(self, seed=None):
        self.at = 0
        return f"at {self.at}", {}

    def step(self, action):
        self.at += int(action)
        return f"at {self.at}", 1 if self.at == 3 else -0.25, self.at == 3, False, {"at": self.at}


class SavedWalk(Walk):
    def snapshot(self):
        return self.at

    async def restore(self, state):
        self.at = state


def test_each_turn_gets_its_reward_until_the_game_ends():
    async def agent(task, chat):
        return await play(chat, Game(Walk()))

    episode = asyncio.run(ScriptedModel("1").run(agent, {}))
    assert (episode.reward, [turn.reward for turn in episode.turns]) == (0.5, [-0.25, -0.25, 1])
    assert [message["content"] for message in episode.messages[::2]] == ["at 0", "at 1", "at 2"]


@pytest.mark.parametrize("kind", [Walk, SavedWalk])
def test_a_snapshot_goes_on_in_another_copy(kind):
    async def agent(task, chat):
        first, second = Game(kind()), Game(kind())
        await play(chat, first, max_turns=2)
        snapshot = await first.snapshot()
        await first.step(5)
        await second.restore(snapshot)
        return {"rest": await play(chat, second), "whole": second.reward}

    episode = asyncio.run(ScriptedModel("1").run(agent, {}))
    assert episode.reward_parts == {"rest": 1, "whole": 0.5}


def test_an_environment_that_does_not_repeat_cannot_be_restored():
    class Restless(Walk):
        resets = itertools.count()

        def reset(self, seed=None):
            return next(self.resets), {}

    async def restore():
        await (game := Game(Restless())).reset()
        await game.restore(await game.snapshot())

    with pytest.raises(RuntimeError, match="answered move 0 differently"):
        asyncio.run(restore())
