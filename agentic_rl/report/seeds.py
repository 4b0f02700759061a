"""The mean and the spread of runs that differ only in their seeds."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from agentic_rl.report.curves import Points, Row, curve, failure_causes, points_of

_SEED = "run.seed"
_MAY_DIFFER = (_SEED, "run.dir", "trackers.run_name")


def seed_sets(configs: Sequence[dict[str, str]]) -> list[list[int]]:
    """The indices of each set of such runs. A seed that is repeated counts only once."""
    sets: dict[frozenset[tuple[str, str]], dict[str, int]] = defaultdict(dict)
    for index, config in enumerate(configs):
        if _SEED in config:
            shared = frozenset(item for item in config.items() if item[0] not in _MAY_DIFFER)
            sets[shared].setdefault(config[_SEED], index)
    return [list(by_seed.values()) for by_seed in sets.values() if len(by_seed) > 1]


def mean_curves(runs: Sequence[list[Row]]) -> dict[str, dict[str, Any]]:
    """Each metric's mean over the runs, with their sample standard deviation as its `spread`."""
    causes = set().union(*map(failure_causes, runs))
    each = [points_of(rows, causes) for rows in runs]
    keys = [key for key in each[0] if all(key in points for points in each)]
    found = {key: _mean_curve(key, [points[key] for points in each]) for key in keys}
    return {key: own for key, own in found.items() if own}


def _mean_curve(key: str, each: list[Points]) -> dict[str, Any] | None:
    """Only at steps that every run has, or the mean would jump where one of them ends."""
    if not (steps := [step for step in each[0] if all(step in points for points in each)]):
        return None
    values = np.array([[points[step] for step in steps] for points in each], float)
    with np.errstate(invalid="ignore", over="ignore"):  # what is not finite becomes a gap
        means = values.mean(0).tolist()
        spreads = (values - values[0]).std(0, ddof=1).tolist()  # exactly 0 for equal values
    mean, spread = (curve(key, dict(zip(steps, own, strict=True))) for own in (means, spreads))
    return mean | {"spread": spread["y"]}
