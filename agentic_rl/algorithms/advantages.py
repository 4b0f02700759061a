"""From a group's rewards to its episodes' advantages."""

import statistics
from collections.abc import Sequence


def group_advantages(rewards: Sequence[float], *, divide_by_std: bool) -> list[float]:
    """Each reward less the group's mean, optionally over its sample standard deviation."""
    if len(set(rewards)) < 2:
        # Exactly zero: a mean's rounding error must not pass for a signal.
        return [0.0] * len(rewards)
    mean = statistics.fmean(rewards)
    scale = statistics.stdev(rewards) + 1e-6 if divide_by_std else 1.0
    return [(reward - mean) / scale for reward in rewards]
