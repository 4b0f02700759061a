"""A data set's scores, with 95% intervals over its distinct tasks."""

import hashlib
import json
import math
import pickle
import re
from collections import Counter, defaultdict
from statistics import fmean
from typing import Any

import numpy as np

from agentic_rl.core.episode import Group
from agentic_rl.core.rewards import rewards_differ
from agentic_rl.loop.metrics import episodes_of, held_out_parts, miss_reward

_Z = 1.959964
_RESAMPLES = 2000
_Outcomes = list[float | None]  # a task's rewards, with None for a failed episode
# Columns that number the rows. pandas leaves its index unnamed, or calls it __index_level_0__.
_NUMBERING = re.compile(r"((row|sample)_)?(id|idx|index|uu?id)|__index_level_0__|", re.IGNORECASE)


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples include a pass: unbiased (arXiv 2107.03374)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def scores(groups: list[Group], pass_reward: float) -> dict[str, Any]:
    """The scores of a data set, in which each task weighs the same.

    A failed episode is a miss in all but `graded_reward`.
    Rows that repeat a task are more samples of it, not more tasks.
    """
    episodes, tasks = episodes_of(groups), rows_by_task(groups)
    miss, outcomes = miss_reward(groups), [_pooled(groups, rows) for rows in tasks]
    graded = [own for of_task in outcomes if (own := [r for r in of_task if r is not None])]
    most = max(map(len, outcomes))
    of_a_row = max(len(group.episodes) for group in groups)
    ks = sorted({2**power for power in range(most.bit_length())} | {most, of_a_row})
    return {
        "tasks": len(tasks),
        "episodes": len(episodes),
        "truncated": sum(episode.status == "truncated" for episode in episodes),
        "failed": dict(Counter(episode.failure.cause for episode in episodes if episode.failure)),
        "reward": mean_with_interval([fmean(_filled(own, miss)) for own in outcomes]),
        "graded_reward": fmean(map(fmean, graded)) if graded else None,
        "miss_reward": miss,
        "reward_parts": held_out_parts(groups),
        "pass_at": {str(k): _pass_rate(outcomes, pass_reward, k) for k in ks},
    }


def headline(groups: list[Group], figures: dict[str, Any], samples: int) -> dict[str, Any]:
    """Returns the main figures, under the names that an evaluation's history keeps."""
    graded = [episode for group in groups for episode in group.graded]
    calls = [episode.metrics.get("tool_calls", 0) for episode in graded]
    rewards = [episode.reward for episode in episodes_of(groups)]
    return {
        "pass_k": samples,
        "avg_reward": fmean(_filled(rewards, figures["miss_reward"])),
        "Pass@k": figures["pass_at"][str(samples)]["mean"],
        "avg_tool_call": fmean(calls) if graded else None,
    }


def paired_difference(before: list[Group], after: list[Group]) -> dict[str, float]:
    """The change in each task's mean reward, averaged. A miss counts the same on both sides.

    The interval is Agresti and Min's: half a task is added for each of the four extreme outcomes,
    or a few tasks that all agree would seem certain.
    """
    miss = miss_reward(before + after)
    pairs = [
        (_filled(_pooled(before, rows), miss), _filled(_pooled(after, rows), miss))
        for rows in rows_by_task(before)
    ]
    seen = [reward for old, new in pairs for reward in old + new]
    span = max(seen) - min(seen) if rewards_differ(seen) else 1.0
    changes = [fmean(new) - fmean(old) for old, new in pairs]
    n = len(changes) + 2
    centre = sum(changes) / n
    variance = (sum(change**2 for change in changes) + span**2) / n - centre**2
    reach = _Z * math.sqrt(variance / n)
    low, high = max(-span, centre - reach), min(span, centre + reach)
    return {"mean": fmean(changes), "low": low, "high": high, "tasks": len(changes)}


def _pooled(groups: list[Group], rows: list[int]) -> _Outcomes:
    return [episode.reward for row in rows for episode in groups[row].episodes]


def _filled(outcomes: _Outcomes, miss: float) -> list[float]:
    return [miss if reward is None else reward for reward in outcomes]


def _pass_rate(outcomes: list[_Outcomes], pass_reward: float, k: int) -> dict[str, float]:
    """Pass@k over the tasks that have k episodes. A failed one does not pass."""
    counts = [(len(own), sum(_reaches(reward, pass_reward) for reward in own)) for own in outcomes]
    return _proportion([pass_at_k(n, passed, k) for n, passed in counts if n >= k])


def _reaches(reward: float | None, least: float) -> bool:
    if reward is None:
        return False
    return reward > least or not rewards_differ([reward, least])  # 0.7 + 0.2 + 0.1 is under 1


def _proportion(values: list[float]) -> dict[str, float]:
    """Wilson's interval. It is cautious for values between 0 and 1, which vary less than those."""
    n, p = len(values), fmean(values)
    centre, scale = p + _Z**2 / (2 * n), 1 + _Z**2 / n
    reach = _Z * math.sqrt(p * (1 - p) / n + _Z**2 / (4 * n**2))
    low, high = max(0.0, (centre - reach) / scale), min(1.0, (centre + reach) / scale)
    return {"mean": p, "low": low, "high": high, "tasks": n}


def mean_with_interval(values: list[float]) -> dict[str, float]:
    """The mean and its interval: the bootstrap's, or Wilson's for 0-or-1 rewards.

    For those, the bootstrap is too sure near 0 and 1.
    """
    nearest = [float(value > 0.5) for value in values]
    if not any(map(rewards_differ, zip(values, nearest, strict=True))):
        return _proportion(nearest)
    generator, sample = np.random.default_rng(0), np.array(values)
    means = [generator.choice(sample, len(sample)).mean() for _ in range(_RESAMPLES)]
    low, high = np.quantile(means, [0.025, 0.975]).tolist()
    return {"mean": fmean(values), "low": low, "high": high, "tasks": len(values)}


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
