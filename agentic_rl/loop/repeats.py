"""Finding held-out rows that repeat a task, as in files that list each question 32 times."""

import hashlib
import json
import pickle
import re
from collections import defaultdict
from typing import Any

from agentic_rl.core.episode import Group

# Columns that number the rows. pandas leaves its index unnamed, or calls it __index_level_0__.
_NUMBERING = re.compile(r"((row|sample)_)?(id|idx|index|uu?id)|__index_level_0__|", re.IGNORECASE)


def rows_by_task(groups: list[Group]) -> list[list[int]]:
    """For each distinct task, the indices of its groups.

    Equal rows are one task. So are rows that differ only in their numbering, if the model was also
    asked the same: an agent may use the number to look its task up. A row that failed before it
    asked anything goes by the other rows, so that a failure adds no task.
    """
    tasks = [group.episodes[0].task for group in groups]
    rests = [_digest(rest) if (rest := _unnumbered(row)) else None for row in tasks]
    openings = [_digest(first) if (first := _opening(group)) else None for group in groups]
    asked: dict[bytes, set[bytes]] = defaultdict(set)
    for rest, opening in zip(rests, openings, strict=True):
        if rest and opening:
            asked[rest].add(opening)
    numbers_are_unused = set(map(len, asked.values())) == {1}
    task_of_row: dict[bytes, object] = {}
    rows = defaultdict(list)
    for index, (row, rest, opening) in enumerate(zip(tasks, rests, openings, strict=True)):
        task: object = _digest(row)
        if rest and (len(asked[rest]) == 1 or numbers_are_unused):
            task = rest
        elif rest and opening:
            task = rest, opening
        # An empty row says nothing of its task, which the agent must have made up.
        rows[task_of_row.setdefault(_digest(row), task) if row else index].append(index)
    return list(rows.values())


def _unnumbered(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {k: _unnumbered(v) for k, v in value.items() if not _NUMBERING.fullmatch(str(k))}


def _opening(group: Group) -> list[Any]:
    """The messages before the model's first reply, with any replies that are only examples."""
    if not (episode := next((each for each in group.episodes if each.messages), None)):
        return []
    replies = [at for at, message in enumerate(episode.messages) if message["role"] == "assistant"]
    return episode.messages[: min(replies[-len(episode.turns) :], default=None)]


def _digest(value: Any) -> bytes:
    text = json.dumps(value, sort_keys=True, default=lambda other: pickle.dumps(other).hex())
    return hashlib.sha256(text.encode()).digest()
