import asyncio
import sqlite3
from dataclasses import replace
from types import SimpleNamespace

import pytest

from agentic_rl.errors import UserError
from agentic_rl.loop.checkpoints import Checkpoints, RunState
from agentic_rl.loop.feedback import FeedbackFeed
from tests.support.episodes import episode, turn

SAVED = episode(turn([1, 2], [3]))
NO_MODELS = SimpleNamespace(trainable=dict)


def open_feed(folder, per_step, max_waiting, taken=0):
    feed = FeedbackFeed(folder / "log", per_step, max_waiting, Checkpoints(folder, keep=2))
    feed.taken = taken
    return feed


async def rated(feed, ids):
    for id in ids:
        await feed.add(str(id), replace(SAVED, task={"id": id}))
    return [await feed.rate(str(id), 1) for id in ids]


async def taken_ids(feed):
    return [group.episodes[0].task["id"] for group in await asyncio.wait_for(feed.take(), 30)]


def test_feedback_is_taken_once_in_order_of_arrival_and_again_after_a_restart(tmp_path):
    async def scenario():
        feed = open_feed(tmp_path, per_step=2, max_waiting=3)
        taking = asyncio.create_task(feed.take())
        for id in "abcd":
            await feed.add(id, SAVED)
        ratings = [("a", 1), ("d", -1), ("d", -1), ("d", 1), ("b", 0.5)]
        verdicts = [await feed.rate(*rating) for rating in ratings]
        assert verdicts == ["unknown", "kept", "kept", "conflict", "kept"]
        groups = await taking
        assert [group.rewards for group in groups] == [[-1], [0.5]]
        assert groups[0].episodes[0].turns == SAVED.turns
        for id in "efgh":
            await feed.add(id, SAVED)
        again = await open_feed(tmp_path, 2, 3).take()
        assert [group.rewards for group in again] == [[-1], [0.5]]
        assert again[0].episodes[0].turns[0].version is None

    asyncio.run(scenario())


def test_a_newer_format_is_refused(tmp_path):
    sqlite3.connect(tmp_path / "log").execute("PRAGMA user_version = 2")
    with pytest.raises(UserError, match="has format 2"):
        open_feed(tmp_path, 1, 1)


def test_feedback_is_trained_after_the_file_was_removed(tmp_path):
    async def scenario():
        feed = open_feed(tmp_path, 2, 9, taken=16)
        await rated(feed, "abcd")
        assert await taken_ids(feed) == ["a", "b"]
        older = open_feed(tmp_path, 2, 9, taken=8)  # as when the newest checkpoint is damaged
        assert [await taken_ids(older) for _ in range(2)] == [["a", "b"], ["c", "d"]]

    asyncio.run(scenario())


def test_the_file_keeps_only_what_a_caller_or_a_resume_may_need(tmp_path):
    async def scenario():
        feed, saved = open_feed(tmp_path, 2, 3), Checkpoints(tmp_path, keep=2)
        for step in range(1, 21):
            await rated(feed, [2 * step, 2 * step + 1])
            await feed.take()
            if step % 4 == 0 and step < 20:
                await saved.begin_save(RunState(step, feed.taken, {}), NO_MODELS)
                await saved.wait()
        rows = sqlite3.connect(tmp_path / "log").execute("SELECT id FROM completions").fetchall()
        assert sorted(int(id) for (id,) in rows) == list(range(26, 42))
        assert await taken_ids(open_feed(tmp_path, 2, 3, taken=24)) == [26, 27]

    asyncio.run(scenario())


def test_feedback_is_refused_while_too_much_waits(tmp_path):
    async def scenario():
        feed = open_feed(tmp_path, 2, 3)
        assert await rated(feed, "abc") + await rated(feed, "d") == [*["kept"] * 3, "backlog"]
        await feed.take()
        assert await feed.rate("d", 1) == "kept"
        assert await taken_ids(feed) == ["c", "d"]

    asyncio.run(scenario())
