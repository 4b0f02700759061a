"""A data set's scores, with 95% intervals over its tasks."""

import math
from collections import Counter
from statistics import fmean
from typing import Any

import numpy as np

from agentic_rl.core.episode import Group
from agentic_rl.core.rewards import rewards_differ
from agentic_rl.loop.metrics import episodes_of, reward_parts
from agentic_rl.loop.repeats import rows_by_task

_Z = 1.959964
_RESAMPLES = 2000


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples include a pass: unbiased (arXiv 2107.03374)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def scores(groups: list[Group], pass_reward: float) -> dict[str, Any]:
    """Failed episodes are counted, and left out of all else. Each task weighs the same.

    Rows that repeat a task are more samples of it, not more tasks.
    """
    episodes, tasks = episodes_of(groups), rows_by_task(groups)
    rewards = [own for rows in tasks if (own := _pooled(groups, rows))]
    most = max(map(len, rewards), default=0)
    of_a_row = max((len(group.rewards) for group in groups), default=0)
    ks = sorted({2**power for power in range(most.bit_length())} | {most, of_a_row} - {0})
    return {
        "tasks": len(tasks),
        "episodes": len(episodes),
        "truncated": sum(episode.status == "truncated" for episode in episodes),
        "failed": dict(Counter(episode.failure.cause for episode in episodes if episode.failure)),
        "reward": _mean(list(map(fmean, rewards))) if rewards else None,
        "reward_parts": reward_parts([episode for episode in episodes if not episode.failure]),
        "pass_at": {str(k): _pass_rate(rewards, pass_reward, k) for k in ks},
    }


def headline(groups: list[Group], figures: dict[str, Any], samples: int) -> dict[str, Any]:
    """Under the names that Training-Free GRPO's users know."""
    graded = [episode for group in groups for episode in group.graded]
    calls = [episode.metrics.get("tool_calls", 0) for episode in graded]
    return {
        "pass_k": samples,
        "avg_reward": fmean(r for group in groups for r in group.rewards) if graded else None,
        "Pass@k": figures["pass_at"].get(str(samples), {}).get("mean"),
        "avg_tool_call": fmean(calls) if graded else None,
    }


def paired_difference(before: list[Group], after: list[Group]) -> dict[str, float] | None:
    """Of mean rewards, over the tasks that both have graded.

    The interval is Agresti and Min's: half a task is added for each of the four extreme outcomes,
    or a few tasks that all agree would seem certain.
    """
    pairs = [(_pooled(before, rows), _pooled(after, rows)) for rows in rows_by_task(before)]
    if not (pairs := [pair for pair in pairs if all(pair)]):
        return None
    seen = [reward for old, new in pairs for reward in old + new]
    span = max(seen) - min(seen) if rewards_differ(seen) else 1.0
    changes = [fmean(new) - fmean(old) for old, new in pairs]
    n = len(changes) + 2
    centre = sum(changes) / n
    variance = (sum(change**2 for change in changes) + span**2) / n - centre**2
    reach = _Z * math.sqrt(variance / n)
    low, high = max(-span, centre - reach), min(span, centre + reach)
    return {"mean": fmean(changes), "low": low, "high": high, "tasks": len(changes)}


def _pooled(groups: list[Group], rows: list[int]) -> list[float]:
    return [reward for row in rows for reward in groups[row].rewards]


def _pass_rate(rewards: list[list[float]], pass_reward: float, k: int) -> dict[str, float]:
    """Over the tasks that have k graded episodes."""
    counts = [(len(own), sum(_reaches(reward, pass_reward) for reward in own)) for own in rewards]
    return _proportion([pass_at_k(n, passed, k) for n, passed in counts if n >= k])


def _reaches(reward: float, least: float) -> bool:
    return reward > least or not rewards_differ([reward, least])  # 0.7 + 0.2 + 0.1 is under 1


def _proportion(values: list[float]) -> dict[str, float]:
    """Wilson's interval. It is cautious for values between 0 and 1, which vary less than those."""
    n, p = len(values), fmean(values)
    centre, scale = p + _Z**2 / (2 * n), 1 + _Z**2 / n
    reach = _Z * math.sqrt(p * (1 - p) / n + _Z**2 / (4 * n**2))
    low, high = max(0.0, (centre - reach) / scale), min(1.0, (centre + reach) / scale)
    return {"mean": p, "low": low, "high": high, "tasks": n}


def _mean(values: list[float]) -> dict[str, float]:
    """By the bootstrap, but for right-or-wrong rewards, where that is too sure near 0 and 1."""
    nearest = [float(value > 0.5) for value in values]
    if not any(map(rewards_differ, zip(values, nearest, strict=True))):
        return _proportion(nearest)
    generator, sample = np.random.default_rng(0), np.array(values)
    means = [generator.choice(sample, len(sample)).mean() for _ in range(_RESAMPLES)]
    low, high = np.quantile(means, [0.025, 0.975]).tolist()
    return {"mean": fmean(values), "low": low, "high": high, "tasks": len(values)}
