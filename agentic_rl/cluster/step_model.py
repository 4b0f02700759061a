"""Predicting a step's seconds in any placement, by playing its episodes forward in time."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agentic_rl.samplers.speed import DecodeSpeed

Seconds = NDArray[np.float64]
_TICKS = 150  # in a step, roughly


class StepEpisodes(NamedTuple):
    """One step's episodes. A group's stand together."""

    group: NDArray[np.int64]  # numbered from 0
    tokens: NDArray[np.float64]  # sampled
    context: NDArray[np.float64]  # [2, episodes]: its tokens at the start, and at the end
    other_s: Seconds  # in tools and graders
    train_s: Seconds  # the episode's part of training, if the trainer had one device


@dataclass(frozen=True)
class Workload:
    steps: list[StepEpisodes]  # later ones repeat these
    speed: DecodeSpeed
    sync_s: float
    offload_s: float  # for the trainer to leave shared devices, and as long to come back
    cache_tokens: float = math.inf  # of an engine


@dataclass(frozen=True)
class Shape:
    """All that the model knows of a placement."""

    ranks: float
    engines: int
    own_engines: int  # which go on while the trainer works
    max_staleness: int = 0
    first_wait: float = math.inf  # the groups that must have finished before the trainer begins
    is_in_order: bool = False  # it takes them as they were drawn, and not as they finish
    slowdown: float = 1.0  # of an engine, where engines share cores


def step_seconds(workload: Workload, shape: Shape) -> float:
    """Returns the mean over one round of the workload's steps, once the feed has filled."""
    filling, count = shape.max_staleness and shape.max_staleness + 1, len(workload.steps)
    run = _Run(workload, shape)
    ends = [0.0, *(run.step(number) for number in range(filling + 2 * count))]
    return (ends[-1] - ends[filling]) / (2 * count)


def with_other_times(
    step: StepEpisodes, speed: DecodeSpeed, engines: int, ends_s: Seconds
) -> StepEpisodes:
    """The step with as much time in tools as makes its groups end at these times."""
    shape, token_s = Shape(1, engines, 0), speed.pass_s + speed.context_s * step.context.mean(0)
    for _ in range(4):  # tools thin out the batches, which in turn shortens sampling
        modelled = _Run(Workload([step], speed, 0, 0), shape, ends_s.max()).group_ends()
        other_s = step.other_s + (ends_s - modelled)[step.group]
        most = np.maximum(0, ends_s[step.group] - step.tokens * token_s)
        step = step._replace(other_s=other_s.clip(0, most))
    return step


@dataclass
class _Sampling:
    episodes: StepEpisodes
    left: NDArray[np.float64]  # the share of each episode
    ends_s: Seconds  # of each episode

    @property
    def context(self) -> NDArray[np.float64]:
        first, last = self.episodes.context[0], self.episodes.context[1]
        return np.asarray(last - self.left * (last - first))


class _Run:
    """Requests spread evenly over the engines, and an episode's tool time over its tokens."""

    def __init__(self, workload: Workload, shape: Shape, about_s: float = 0.0) -> None:
        self._workload, self._shape = workload, shape
        self._now_s, self._beside, self._under_way = 0.0, 0.0, dict[int, _Sampling]()
        self._about_s = about_s or max(map(self._rough_seconds, workload.steps))

    def group_ends(self) -> Seconds:
        sampling = self._admit(0)
        while sampling.left.any():
            self._sample(self._about_s / _TICKS, self._shape.engines)
        return _of_groups(sampling)

    def step(self, number: int) -> float:
        """Plays the step, and returns when it ends."""
        workload, shape, began_s = self._workload, self._shape, self._now_s
        own, *_ = map(self._admit, range(number, number + shape.max_staleness + 1))
        costs_s = np.bincount(own.episodes.group, own.episodes.train_s) / shape.ranks
        takes_turns = shape.own_engines < shape.engines
        needed = min(shape.first_wait, len(costs_s))
        while np.isfinite(_of_groups(own)).sum() < needed:
            self._sample(self._about_s / _TICKS, shape.engines)
        # The last tick went past that moment, which an earlier step may have held up instead.
        self._now_s = max(began_s, np.sort(_of_groups(own))[int(needed) - 1])
        free_s = self._now_s + takes_turns * workload.offload_s
        while own.left.any():
            self._sample(self._about_s / _TICKS, shape.own_engines)
        ends_s = _of_groups(own)
        for group in range(len(ends_s)) if shape.is_in_order else ends_s.argsort():
            free_s = max(free_s, ends_s[group]) + costs_s[group]
        del self._under_way[number]
        while (left_s := free_s - self._now_s) > 1e-9:
            self._sample(min(left_s, self._about_s / _TICKS), shape.own_engines)
        self._now_s = free_s + workload.sync_s + takes_turns * workload.offload_s
        return self._now_s

    def _admit(self, number: int) -> _Sampling:
        if number not in self._under_way:
            episodes = self._workload.steps[number % len(self._workload.steps)]
            ones = np.ones(len(episodes.group))
            self._under_way[number] = _Sampling(episodes, ones, ones * math.inf)
        return self._under_way[number]

    def _sample(self, seconds: float, engines: int) -> None:
        """Advances the clock, and the episodes under way.

        With no engine, each episode soon waits for one, and so stands still.
        """
        if not engines:
            self._now_s += seconds
            return
        beside = self._context_beside(engines)
        for own in self._under_way.values():
            whole_s = np.maximum(self._sampling_seconds(own, beside) + own.episodes.other_s, 1e-9)
            ends = (own.left > 0) & (own.left * whole_s <= seconds)
            own.ends_s[ends] = self._now_s + (own.left * whole_s)[ends]
            own.left = np.where(ends, 0, np.maximum(0, own.left - seconds / whole_s))
        self._now_s += seconds

    def _sampling_seconds(self, own: _Sampling, beside: float) -> Seconds:
        """Returns the seconds that sampling each whole episode takes at this moment's speed."""
        speed, load = self._workload.speed, own.context + beside
        passes = np.maximum(1, load / self._workload.cache_tokens)  # as requests take turns
        token_s = self._shape.slowdown * (speed.pass_s * passes + speed.context_s * load)
        return np.asarray(own.episodes.tokens * token_s)

    def _context_beside(self, engines: int) -> float:
        """The tokens of the other requests in a request's engine."""
        for _ in range(2):  # the slower the engines, the more of its time an episode is in one
            requests = tokens = 0.0
            for own in self._under_way.values():
                sampling_s = self._sampling_seconds(own, self._beside)
                inside = (own.left > 0) * sampling_s / (sampling_s + own.episodes.other_s + 1e-12)
                requests, tokens = requests + inside.sum(), tokens + float(inside @ own.context)
            self._beside = tokens * (1 / engines - 1 / requests) if requests > engines else 0.0
        return self._beside

    def _rough_seconds(self, step: StepEpisodes) -> float:
        speed, shape = self._workload.speed, self._shape
        reading_s = step.tokens * step.context.mean(0) * speed.context_s
        longest = (step.tokens * speed.pass_s + reading_s + step.other_s).max()
        busy = reading_s.sum() / shape.engines + step.train_s.sum() / shape.ranks
        return float(max(longest + busy, 1e-6))


def _of_groups(sampling: _Sampling) -> Seconds:
    """Returns when each group ended, or infinity."""
    firsts = np.flatnonzero(np.diff(sampling.episodes.group, prepend=-1))
    return np.maximum.reduceat(sampling.ends_s, firsts)
