"""A served model's completions and their feedback, as a feed that survives a kill."""

import asyncio
import json
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from agentic_rl.core.episode import Episode, Group
from agentic_rl.errors import UserError
from agentic_rl.loop.checkpoints import Checkpoints
from agentic_rl.loop.episode_json import as_json, from_json
from agentic_rl.loop.feed import Feed, OnFinished

Verdict = Literal["kept", "unknown", "conflict", "backlog"]
FEEDBACK_FILE = "feedback.db"
FORMAT_VERSION = 1
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS completions (
    serial INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT UNIQUE NOT NULL,
    episode TEXT NOT NULL,
    reward REAL,
    position INTEGER UNIQUE
);
PRAGMA user_version = {FORMAT_VERSION};
"""


class FeedbackFeed(Feed):
    """Stores completions and rewards. `add` and `rate` return once their record is on disk.

    Feedback has a position, in order of arrival, which a checkpoint records.
    It keeps the last `max_waiting` completions, and older feedback that a resume may train on.
    """

    task_count = None

    def __init__(
        self, file: Path, records_per_step: int, max_waiting: int, checkpoints: Checkpoints
    ) -> None:
        self.taken, self._checkpoints = 0, checkpoints
        self._file, self._per_step, self._max_waiting = file, records_per_step, max_waiting
        self._thread = ThreadPoolExecutor(1)  # a write waits for the disk
        self._news, self._opened = asyncio.Event(), asyncio.Event()
        self._database = self._thread.submit(self._guarded, self._open).result()

    async def opened(self) -> None:
        await self._opened.wait()

    async def add(self, id: str, episode: Episode) -> None:
        await self._in_turn(self._add, id, json.dumps(as_json(episode)))

    async def rate(self, id: str, reward: float) -> Verdict:
        # Shielded, so that a caller who hangs up cannot leave `take` unaware of the record.
        rating = asyncio.ensure_future(self._in_turn(self._rate, id, reward))
        rating.add_done_callback(lambda _: self._news.set())
        return await asyncio.shield(rating)

    def admit(self, steps: Sequence[int]) -> None:
        self._opened.set()  # callers start the episodes

    async def take(self, on_finished: OnFinished | None = None) -> list[Group]:
        await self._in_turn(self._forget_trained)
        self._news.clear()
        while len(groups := await self._in_turn(self._next_groups)) < self._per_step:
            await self._news.wait()
            self._news.clear()
        self.taken = groups[-1].episodes[0].group + 1
        return groups

    def close(self) -> None:
        """Every write is already whole."""

    async def _in_turn(self, work: Callable[..., Any], *args: Any) -> Any:
        return await asyncio.wrap_future(self._thread.submit(self._guarded, work, *args))

    def _guarded(self, work: Callable[..., Any], *args: Any) -> Any:
        try:
            return work(*args)
        except sqlite3.Error as error:
            raise UserError(f"cannot use {self._file}: {error}") from error

    def _open(self) -> sqlite3.Connection:
        database = sqlite3.connect(self._file)
        if (version := database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT_VERSION:
            raise UserError(f"{self._file} has format {version}; upgrade agentic_rl to use it")
        database.executescript("PRAGMA synchronous = EXTRA;" + _SCHEMA)
        self._inherited = database.execute("SELECT MAX(serial) FROM completions").fetchone()[0] or 0
        return database

    def _add(self, id: str, episode: str) -> None:
        with self._database as database:
            insert = "INSERT INTO completions (id, episode) VALUES (?, ?)"
            too_old = database.execute(insert, (id, episode)).lastrowid - self._max_waiting
            database.execute(
                "DELETE FROM completions WHERE position IS NULL AND serial <= ?", (too_old,)
            )

    def _rate(self, id: str, reward: float) -> Verdict:
        with self._database as database:
            row = database.execute("SELECT reward FROM completions WHERE id = ?", (id,)).fetchone()
            if not row or row[0] is not None:
                return "unknown" if not row else "kept" if row[0] == reward else "conflict"
            [last] = database.execute("SELECT MAX(position) FROM completions").fetchone()
            # The checkpoint is ahead of the file if that was emptied, removed or restored.
            position = max(self.taken, 0 if last is None else last + 1)
            if position - self.taken >= max(self._max_waiting, self._per_step):
                return "backlog"
            update = "UPDATE completions SET reward = ?, position = ? WHERE id = ?"
            database.execute(update, (reward, position, id))
        return "kept"

    def _forget_trained(self) -> None:
        """Deletes feedback from before the oldest checkpoint, to which a resume may fall back."""
        saved = min((state.groups_taken for state in self._checkpoints.states()), default=0)
        with self._database as database:
            database.execute(
                "DELETE FROM completions"
                " WHERE position < ? AND serial <= (SELECT MAX(serial) FROM completions) - ?",
                (saved, self._max_waiting),
            )

    def _next_groups(self) -> list[Group]:
        """The next step's groups, or an empty list until there are enough."""
        rows = self._database.execute(
            "SELECT serial, episode, reward, position FROM completions"
            " WHERE position >= ? ORDER BY position LIMIT ?",
            (self.taken, self._per_step),
        ).fetchall()
        return [self._group(*row) for row in rows] if len(rows) == self._per_step else []

    def _group(self, serial: int, saved: str, reward: float, position: int) -> Group:
        episode = replace(from_json(json.loads(saved)), reward=reward, group=position)
        # The steps since the last checkpoint may come out differently this time.
        return Group([episode.without_versions() if serial <= self._inherited else episode])
