"""How fast an engine decodes, fitted to the times that its replies took."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_LEAST_SPREAD = 0.1  # of the load, over its mean, from which a slope can be told


class TimedReply(NamedTuple):
    start_s: float
    end_s: float
    context: int  # tokens, at its start
    sampled: int


class DecodeSpeed(NamedTuple):
    """A token takes `pass_s`, and `context_s` more for each token of the requests in the engine.

    The second includes reading prompts, and any wait for room in the cache.
    """

    pass_s: float
    context_s: float

    @classmethod
    def fitted(cls, engines: list[list[TimedReply]]) -> "DecodeSpeed":
        """Fits the speed to the engines' timed replies.

        If loads were all alike, it takes the engines to be full, which favours no change.
        """
        rows = [np.empty((3, 0)), *(_loads(np.array(own).T) for own in engines if own)]
        tokens, seconds, loads = np.concatenate(rows, axis=1)
        if not tokens.sum():
            return cls(0.0, 0.0)
        mean_s, mean_load = seconds.sum() / tokens.sum(), np.average(loads, weights=tokens)
        variance = np.average((loads - mean_load) ** 2, weights=tokens)
        slope = mean_s / mean_load
        if variance > (_LEAST_SPREAD * mean_load) ** 2:
            slope = np.clip((loads - mean_load) @ seconds / tokens.sum() / variance, 0, slope)
        return cls(float(mean_s - slope * mean_load), float(slope))


def _loads(replies: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each of an engine's replies: its tokens, its seconds, and the engine's mean load."""
    start_s, end_s, context, sampled = replies
    times, at = np.unique(np.concatenate([start_s, end_s]), return_inverse=True)
    # A context grows evenly, so the load is a line between any two starts or ends.
    slopes = sampled / (seconds := np.maximum(end_s - start_s, 1e-9))
    levels = context - slopes * (start_s - times[0])
    level, slope = (
        np.bincount(at, np.concatenate([x, -x])).cumsum()[:-1] for x in (levels, slopes)
    )
    areas = (level + slope * ((times[:-1] + times[1:]) / 2 - times[0])) * np.diff(times)
    at_start, at_end = np.split(np.append(0, areas.cumsum())[at], 2)
    return np.stack([sampled, seconds, (at_end - at_start) / seconds])
