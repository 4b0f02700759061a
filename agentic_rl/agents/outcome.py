"""Telling a reward from a failure, at the boundary with the user's code."""

import numbers
import re
import traceback
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from agentic_rl.core.episode import OVERFLOW, POLICY, Failure, Turn
from agentic_rl.core.rewards import REWARD_RULE, is_trainable_reward
from agentic_rl.errors import UserError
from agentic_rl.runtime.service_calls import FREE_CALLS

_OUR_FOLDER = str(Path(__file__).parents[1]) + "/"
# What other frameworks call the whole reward, in a dict whose other keys they only log.
_TOTAL = re.compile(
    r"(total|overall|final|combined)?[_ -]?(score|reward)s?|total|overall|sum|(score|reward)_total",
    re.IGNORECASE,
)


class Grade(NamedTuple):
    reward: float
    parts: dict[str, float]
    roles: Mapping[str, float] = {}


class InvalidRewardError(Exception):
    pass


def checked_reward(value: object) -> float:
    if not isinstance(value, numbers.Real | np.bool_) or not is_trainable_reward(value):
        raise InvalidRewardError(f"{REWARD_RULE}, not {value!r:.80}")
    return float(value)


def checked_grade(value: object) -> Grade:
    """The grade for what an agent returned: a reward, or a dict of its named parts."""
    if isinstance(value, dict) and value:
        if len(value) > 1 and (total := next(filter(_TOTAL.fullmatch, map(str, value)), None)):
            raise InvalidRewardError(
                f"the reward {value!r:.200} is ambiguous: a dict's values are added up, but "
                f"{total!r} looks like their total. Return that value alone. If it is only one "
                "part, give it another name, such as 'correct'"
            )
        parts = {str(name): checked_reward(part) for name, part in value.items()}
        return Grade(checked_reward(sum(parts.values())), parts)
    return Grade(checked_reward(value), {})


def by_role(grade: Grade, turns: list[Turn], named: Collection[str]) -> Grade:
    """A dict that has one of the `named` roles gives each role its reward, and is not added up."""
    rewards, roles = grade.parts, {POLICY, *named}
    if rewards.keys().isdisjoint(named):
        return grade
    if other := next((name for name in rewards if name not in roles), None):
        raise InvalidRewardError(
            f"the reward {rewards!r:.200} is for each role, but no call named the role {other!r}. "
            "If it is a part, add it to a role's reward; if a role, list it in roles.played_by"
        )
    if unpaid := next((t.role for t in turns if t.train and t.role not in rewards), None):
        raise InvalidRewardError(
            f"the reward {rewards!r:.200} has none for the role {unpaid!r}; give it one, or call "
            "it with train=False"
        )
    first = next((turn.role for turn in turns if turn.role in rewards), next(iter(rewards)))
    return Grade(rewards[first], {}, rewards)


def failure_from(error: BaseException) -> Failure:
    """The error as a failure, whose traceback starts at the user's first frame."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_OUR_FOLDER):
        frames = frames.tb_next
    detail = "".join(traceback.format_exception(type(error), error, frames))
    return Failure(type(error).__name__, detail.rstrip())


def sampler_failure(error: BaseException) -> Failure:
    """The failure of an episode whose sampler raised `error`.

    A `UserError` is raised: a dead sampler's episodes are redone, and a bad key stops all.
    """
    if isinstance(error, UserError):
        raise error
    return failure_from(error)


def timeout_failure(timeout_s: float) -> Failure:
    return Failure(
        "timeout",
        f"the agent did not finish within {timeout_s:g} s (agent.timeout_s). Waiting for the "
        "model, a grader or the sandbox is not counted, but each call after the first "
        f"{FREE_CALLS} counts as 1 s",
    )


def overflow_failure(failure: Failure) -> Failure:
    """The failure of an agent whose context had filled up, which `grade_overflows` will grade."""
    return Failure(OVERFLOW, f"the context filled up, and the agent then failed:\n{failure.detail}")
