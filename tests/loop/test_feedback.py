import asyncio
import sqlite3

import pytest

from agentic_rl.core.errors import UserError
from agentic_rl.loop.feedback import FeedbackFeed
from tests.support.episodes import episode, turn

SAVED = episode(turn([1, 2], [3]))


def test_feedback_is_taken_once_in_order_of_arrival_and_again_after_a_restart(tmp_path):
    async def scenario():
        feed = FeedbackFeed(tmp_path / "log", records_per_step=2, max_waiting=3)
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
        again = await FeedbackFeed(tmp_path / "log", 2, 3).take()
        assert [group.rewards for group in again] == [[-1], [0.5]]
        assert again[0].episodes[0].turns[0].version is None

    asyncio.run(scenario())


def test_a_newer_format_is_refused(tmp_path):
    sqlite3.connect(tmp_path / "log").execute("PRAGMA user_version = 2")
    with pytest.raises(UserError, match="has format 2"):
        FeedbackFeed(tmp_path / "log", 1, 1)
