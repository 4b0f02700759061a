"""From a group's rewards to its episodes' advantages."""

import statistics

from agentic_rl.core.rewards import rewards_differ


def centred(rewards: list[float]) -> list[float]:
    if not rewards_differ(rewards):
        return [0.0] * len(rewards)  # exactly: a mean's rounding error must not pass for a signal
    mean = statistics.fmean(rewards)
    return [reward - mean for reward in rewards]


def standardised(rewards: list[float]) -> list[float]:
    scale = statistics.stdev(rewards) + 1e-6 if len(rewards) > 1 else 1.0
    return [advantage / scale for advantage in centred(rewards)]


def leave_one_out(rewards: list[float]) -> list[float]:
    """RLOO's (arXiv 2402.14740): each reward less the mean of the others."""
    return [advantage * len(rewards) / max(1, len(rewards) - 1) for advantage in centred(rewards)]
