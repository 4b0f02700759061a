"""Comparing rewards."""

import math
from collections.abc import Collection


def rewards_differ(rewards: Collection[float]) -> bool:
    """Whether they differ by more than rounding: 0.1 + 0.2 is 0.3, and 0.1 + 0.2 - 0.3 is 0."""
    low, high = min(rewards, default=0.0), max(rewards, default=0.0)
    return not math.isclose(low, high, rel_tol=1e-10, abs_tol=1e-12)
