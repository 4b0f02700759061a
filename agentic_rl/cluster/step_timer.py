"""Timing a colocated run's steps, as a workload for the step model."""

import asyncio
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean

import numpy as np

from agentic_rl.cluster.layout import Layout
from agentic_rl.cluster.step_model import StepEpisodes, Workload, with_other_times
from agentic_rl.core.episode import Group
from agentic_rl.core.loop import GroupRequest, Metrics, Rollouts
from agentic_rl.samplers.speed import DecodeSpeed


@dataclass(frozen=True)
class _Finished:
    seconds: float
    sampled: list[int]  # the tokens of each episode
    prompts: list[int]
    trained: list[int]


@dataclass
class StepTimer:
    """`Rollouts` that note when each group of the timed steps ends, whatever kind of agent runs."""

    rollouts: Rollouts
    steps: range
    _groups: dict[int, dict[int, _Finished]] = field(default_factory=dict, init=False)
    _metrics: dict[int, Metrics] = field(default_factory=dict, init=False)

    def start(self, requests: list[GroupRequest]) -> list[asyncio.Future[Group]]:
        groups, now = self.rollouts.start(requests), asyncio.get_running_loop().time()
        for request, group in zip(requests, groups, strict=True):
            if request.step in self.steps:
                group.add_done_callback(partial(self._note, request, now))
        return groups

    def step_done(self, step: int, metrics: Metrics) -> None:
        if step in self.steps:
            self._metrics[step] = metrics

    def workload(self, layout: Layout, speed: DecodeSpeed, cache_tokens: float) -> Workload:
        def mean(key: str) -> float:
            return fmean(metrics[key] for metrics in self._metrics.values())

        offload_s = max(0.0, mean("time/train") - mean("time/trainer_busy"))
        sync_s = max(mean("time/sync") - offload_s, mean("time/sync") / 2)
        return Workload(
            [self._step(n, layout, speed) for n in self._metrics],
            speed,
            sync_s,
            offload_s,
            cache_tokens,
        )

    def _step(self, step: int, layout: Layout, speed: DecodeSpeed) -> StepEpisodes:
        groups = [group for _, group in sorted(self._groups[step].items())]
        trained = np.concatenate([group.trained for group in groups]).astype(float)
        busy_s = self._metrics[step]["time/trainer_busy"] * layout.trainer.ranks
        episodes = StepEpisodes(
            group=np.arange(len(groups)).repeat([len(group.sampled) for group in groups]),
            tokens=np.concatenate([group.sampled for group in groups]).astype(float),
            context=np.stack([np.concatenate([group.prompts for group in groups]), trained]),
            other_s=np.zeros(len(trained)),
            train_s=trained * busy_s / max(1.0, trained.sum()),
        )
        ends_s = np.array([group.seconds for group in groups])
        return with_other_times(episodes, speed, layout.engines, ends_s)

    def _note(self, request: GroupRequest, started: float, group: asyncio.Future[Group]) -> None:
        if group.cancelled() or group.exception():  # which the feed reports
            return
        episodes = group.result().episodes
        self._groups.setdefault(request.step, {})[request.id] = _Finished(
            asyncio.get_running_loop().time() - started,
            [episode.sampled_tokens for episode in episodes],
            [len(e.turns[0].context_ids) if e.turns else 0 for e in episodes],
            [sum(len(run) for t in e.turns for run in t.stored_ids) for e in episodes],
        )
