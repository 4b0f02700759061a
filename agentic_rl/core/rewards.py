"""Checking, comparing and printing rewards."""

import math
import numbers
from collections.abc import Collection, Mapping
from typing import SupportsFloat

_LARGEST = 1e38  # advantages are float32, in which the difference of two rewards must fit
REWARD_RULE = f"a reward must be a finite number, at most {_LARGEST:g} in size"


def is_trainable_reward(value: SupportsFloat) -> bool:
    """Whether it meets `REWARD_RULE`. An integer may be too large to become a float."""
    return abs(int(value) if isinstance(value, numbers.Integral) else float(value)) <= _LARGEST


def rewards_differ(rewards: Collection[float]) -> bool:
    """Whether they differ by more than rounding: 0.1 + 0.2 is 0.3, and 0.1 + 0.2 - 0.3 is 0."""
    low, high = min(rewards, default=0.0), max(rewards, default=0.0)
    return not math.isclose(low, high, rel_tol=1e-10, abs_tol=1e-12)


def with_misses_counted(row: Mapping[str, float]) -> dict[str, float]:
    """A row of metrics whose `eval/reward` covers the failed episodes too.

    A row that has no `eval/miss_reward` left them out, and its mean is the lowest reward it shows.
    """
    needed = ("eval/reward", "eval/failed", "eval/episodes")
    if "eval/miss_reward" in row or any(key not in row for key in needed) or not row["eval/failed"]:
        return dict(row)
    graded, failed = row["eval/reward"], row["eval/failed"] / max(1, row["eval/episodes"])
    reward = (1 - failed) * graded + failed * min(0.0, graded)
    return {**row, "eval/reward": reward, "eval/graded_reward": graded}


def describe_reward(row: Mapping[str, float], key: str) -> str:
    """A row's `reward/mean` or `eval/reward`, with the failures behind it."""
    is_held_out = key == "eval/reward"
    failed = row.get("eval/failed" if is_held_out else "episodes/failed")
    score = f"{with_misses_counted(row)[key]:.3f}"
    if not failed:
        return score
    if is_held_out:
        return f"{score} ({failed:.0f} of {row['eval/episodes']:.0f} failed, counted as misses)"
    return f"{score} ({failed:.0f} of {row['episodes/total']:.0f} failed, left out)"
