"""Telling a reward from a failure, at the boundary with the user's code."""

import math
import numbers
import traceback
from pathlib import Path
from typing import NamedTuple

import numpy as np

from agentic_rl.core.episode import Failure
from agentic_rl.core.errors import UserError

_OUR_FOLDER = str(Path(__file__).parents[1]) + "/"


class Grade(NamedTuple):
    reward: float
    parts: dict[str, float]


class InvalidRewardError(Exception):
    pass


def checked_reward(value: object) -> float:
    if not isinstance(value, numbers.Real | np.bool_) or not math.isfinite(value):
        raise InvalidRewardError(f"a reward must be a finite number, not {value!r:.80}")
    return float(value)


def checked_grade(value: object) -> Grade:
    """An agent returns a reward, or a dict of its named parts."""
    if isinstance(value, dict) and value:
        parts = {str(name): checked_reward(part) for name, part in value.items()}
        return Grade(checked_reward(sum(parts.values())), parts)
    return Grade(checked_reward(value), {})


def failure_from(error: BaseException) -> Failure:
    """The traceback starts at the user's first frame."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_OUR_FOLDER):
        frames = frames.tb_next
    detail = "".join(traceback.format_exception(type(error), error, frames))
    return Failure(type(error).__name__, detail.rstrip())


def sampler_failure(error: Exception) -> Failure:
    """A `UserError` is raised: a dead sampler's episodes are redone, and a bad key stops all."""
    if isinstance(error, UserError):
        raise error
    return failure_from(error)


def timeout_failure(timeout_s: float) -> Failure:
    return Failure("timeout", f"the agent did not finish within {timeout_s:g} s (agent.timeout_s)")
