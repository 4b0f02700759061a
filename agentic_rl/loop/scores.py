"""A data set's scores, with 95% intervals over its tasks."""

import math
from collections import Counter
from statistics import fmean
from typing import Any

import numpy as np

from agentic_rl.core.episode import Group
from agentic_rl.loop.metrics import episodes_of, reward_parts

_Z = 1.959964
_RESAMPLES = 2000


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples include a pass: unbiased (arXiv 2107.03374)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def scores(groups: list[Group], pass_reward: float) -> dict[str, Any]:
    """Failed episodes are counted, and left out of all else. Each task weighs the same."""
    episodes, rewards = episodes_of(groups), [group.rewards for group in groups if group.rewards]
    most = max(map(len, rewards), default=0)
    ks = sorted({2**power for power in range(most.bit_length())} | {most} - {0})
    return {
        "tasks": len(groups),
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
    pairs = [(b.rewards, a.rewards) for b, a in zip(before, after, strict=True)]
    if not (pairs := [pair for pair in pairs if all(pair)]):
        return None
    seen = [reward for old, new in pairs for reward in old + new]
    span = max(seen) - min(seen) or 1.0
    changes = [fmean(new) - fmean(old) for old, new in pairs]
    n = len(changes) + 2
    centre = sum(changes) / n
    variance = (sum(change**2 for change in changes) + span**2) / n - centre**2
    reach = _Z * math.sqrt(variance / n)
    low, high = max(-span, centre - reach), min(span, centre + reach)
    return {"mean": fmean(changes), "low": low, "high": high, "tasks": len(changes)}


def _pass_rate(rewards: list[list[float]], pass_reward: float, k: int) -> dict[str, float]:
    """Over the tasks that have k graded episodes."""
    least = pass_reward - 1e-9  # parts of 0.7, 0.2 and 0.1 add up to less than 1
    counts = [(len(own), sum(reward >= least for reward in own)) for own in rewards]
    return _proportion([pass_at_k(n, passed, k) for n, passed in counts if n >= k])


def _proportion(values: list[float]) -> dict[str, float]:
    """Wilson's interval. It is cautious for values between 0 and 1, which vary less than those."""
    n, p = len(values), fmean(values)
    centre, scale = p + _Z**2 / (2 * n), 1 + _Z**2 / n
    reach = _Z * math.sqrt(p * (1 - p) / n + _Z**2 / (4 * n**2))
    low, high = max(0.0, (centre - reach) / scale), min(1.0, (centre + reach) / scale)
    return {"mean": p, "low": low, "high": high, "tasks": n}


def _mean(values: list[float]) -> dict[str, float]:
    """By the bootstrap, but for right-or-wrong rewards, where that is too sure near 0 and 1."""
    if set(values) <= {0.0, 1.0}:
        return _proportion(values)
    generator, sample = np.random.default_rng(0), np.array(values)
    means = [generator.choice(sample, len(sample)).mean() for _ in range(_RESAMPLES)]
    low, high = np.quantile(means, [0.025, 0.975]).tolist()
    return {"mean": fmean(values), "low": low, "high": high, "tasks": len(values)}
