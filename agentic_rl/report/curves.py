"""From a run's rows of metrics to a curve for each."""

import math
from collections import defaultdict
from statistics import fmean
from typing import Any

from agentic_rl.core.rewards import with_misses_counted

Row = dict[str, Any]
Points = dict[int, float]  # by step

_MOST_POINTS = 2000
_CAUSE = "episodes/failed/"
_PER_EPISODE = {
    "length/sampled": "tokens/sampled",
    "length/total": "tokens/total",
    "stop/truncated": "episodes/truncated",
    "stop/failed": "episodes/failed",
}


def curves(rows: list[Row]) -> dict[str, dict[str, Any]]:
    return {key: curve(key, own) for key, own in points_of(rows, failure_causes(rows)).items()}


def failure_causes(rows: list[Row]) -> set[str]:
    return {key for row in rows for key in row if key.startswith(_CAUSE)}


def points_of(rows: list[Row], causes: set[str]) -> dict[str, Points]:
    """The values of each metric, and of those that the page derives from them."""
    points: dict[str, Points] = defaultdict(dict)
    for row in rows:
        for key, value in (with_misses_counted(row) | _per_episode(row, causes)).items():
            points[key][row["step"]] = value
    return {key: own for key, own in points.items() if key != "step"}


def totals(rows: list[Row]) -> dict[str, float]:
    """The sums of counts and times over the whole run, which a thinned curve could not give."""
    sums: dict[str, float] = defaultdict(float)
    for row in rows:
        for key, value in row.items():
            if key.startswith(("episodes/", "eval/episodes", "time/")):
                sums[key] += value
    return {key: value for key, value in sums.items() if math.isfinite(value)}


def finite(value: float | None) -> float | None:
    """The value to six digits, or None if it is not finite, as JSON has no NaN."""
    return float(f"{value:.6g}") if value is not None and math.isfinite(value) else None


def _per_episode(row: Row, causes: set[str]) -> Row:
    if not (episodes := row.get("episodes/total")):
        return {}
    shares = {name: row[key] / episodes for name, key in _PER_EPISODE.items() if key in row}
    shares["stop/ok"] = 1 - shares.get("stop/truncated", 0) - shares.get("stop/failed", 0)
    return shares | {cause: row.get(cause, 0) for cause in causes}  # a row lists none that is 0


def curve(key: str, by_step: Points) -> dict[str, Any]:
    """A metric's curve, pooled over stretches of steps if long. A non-finite value is a gap."""
    points = list(by_step.items())
    pooled = math.ceil(len(points) / _MOST_POINTS)
    stretches = [points[first : first + pooled] for first in range(0, len(points), pooled)]
    return {
        "x": [stretch[-1][0] for stretch in stretches],
        "y": [_pool(key, [value for _, value in stretch]) for stretch in stretches],
        "pooled": pooled,
    }


def _pool(key: str, values: list[float]) -> float | None:
    if not all(map(math.isfinite, values)):
        return None
    return finite(max(values) if key.endswith("/max") else fmean(values))
