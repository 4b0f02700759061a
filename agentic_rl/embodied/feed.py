"""The loop's sources of experience: a step's segments, demonstrations and evaluations."""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import Any

from agentic_rl.cluster.actor import all_answers
from agentic_rl.core.episode import Episode, Group
from agentic_rl.core.loop import Metrics
from agentic_rl.embodied.cluster import Cluster
from agentic_rl.embodied.config import EmbodiedConfig
from agentic_rl.embodied.simulators import Tally
from agentic_rl.embodied.transitions import Segment
from agentic_rl.embodied.worker import Collected, Position, RolloutWorker, Weights, episode_seed
from agentic_rl.loop.feed import OnFinished
from agentic_rl.loop.metrics import episodes_of
from agentic_rl.runtime.files import replacing
from agentic_rl.runtime.seeds import derive_seed


class SimulatorFeed:
    """A step's segments are collected under the weights that were newest when it was admitted."""

    task_count = None

    def __init__(self, config: EmbodiedConfig, cluster: Cluster) -> None:
        self._config, self._cluster = config, cluster
        self._step, self._admitted, self._env_steps = 0, 0, 0
        self._positions: list[Position] = []
        self._started: deque[asyncio.Task[list[Collected]]] = deque()
        self.metrics: Metrics = {}

    @property
    def taken(self) -> Any:
        return {"env_steps": self._env_steps, "simulators": self._positions}

    @taken.setter
    def taken(self, state: Any) -> None:
        self._env_steps, self._positions = state["env_steps"], state["simulators"]
        everyone, workers = [own for some in self._positions for own in some], self._cluster.workers
        for worker, own in zip(workers, _shares(everyone, len(workers)), strict=True):
            worker.position = [] if self._config.env.realtime else own

    def admit(self, steps: Sequence[int]) -> None:
        self._step = steps[0]
        for step in steps:
            if step > max(self._admitted, self._config.demonstrations.cloning_steps):
                self._admitted = step
                self._start(step)

    async def take(self, on_finished: OnFinished | None = None) -> list[Group]:
        is_cloning = self._step <= self._config.demonstrations.cloning_steps
        found = [] if is_cloning else await self._collected()
        segments = [
            Segment([as_episode(tally) for tally in own.episodes], own.transitions)
            for own in found
            if own.transitions
        ]
        self._positions = [own.position for own in found]
        self._env_steps += sum(int(own.transitions.executed.sum()) for own in segments)
        failures = sum(worker.failures for worker in self._cluster.workers)
        self.metrics = {"env/steps": self._env_steps, "env/replaced": failures}
        return list(segments)

    def close(self) -> None:
        while self._started:
            if not (task := self._started.pop()).cancel() and not task.cancelled():
                task.exception()  # or asyncio would print it

    async def _collected(self) -> list[Collected]:
        return await self._started.popleft()

    def _start(self, step: int) -> None:
        self._started.append(
            asyncio.create_task(self._collect(step, self._cluster.trainer.weights))
        )

    async def _collect(self, step: int, weights: Weights) -> list[Collected]:
        config, seed = self._config, derive_seed(self._config.run.seed, "train", step)
        if config.algorithm.name == "grpo":
            size = config.algorithm.group_size
            seeds = [episode_seed(seed, n // size) for n in range(config.env.count)]
            return await play(self._cluster, weights, seed, seeds, "train")
        return await all_answers(
            worker.call(RolloutWorker.collect, weights, derive_seed(seed, n), self._is_random(step))
            for n, worker in enumerate(self._cluster.workers)
        )

    def _is_random(self, step: int) -> bool:
        keys, is_cloned = self._config.algorithm, self._config.demonstrations.cloning_steps
        return keys.is_off_policy and step <= keys.warmup_steps and not is_cloned


class RealtimeFeed(SimulatorFeed):
    """The workers collect without a pause, and a step takes whatever has arrived, if anything."""

    def __init__(self, config: EmbodiedConfig, cluster: Cluster) -> None:
        super().__init__(config, cluster)
        self._arrived: asyncio.Queue[Collected | None] = asyncio.Queue()

    def _start(self, step: int) -> None:
        for number in () if self._started else range(len(self._cluster.workers)):
            self._started.append(task := asyncio.create_task(self._keep_collecting(number, step)))
            task.add_done_callback(lambda _: self._arrived.put_nowait(None))

    async def _collected(self) -> list[Collected]:
        is_idle = self._step <= self._config.last_warmup_step + 1  # with nothing to learn from
        found = [await self._arrived.get()] if is_idle else []
        found += (self._arrived.get_nowait() for _ in range(self._arrived.qsize()))
        for task in self._started:
            if task.done():
                task.result()  # it only ends by raising
        return [own for own in found if own]

    async def _keep_collecting(self, number: int, first: int) -> list[Collected]:
        seed, cluster = derive_seed(self._config.run.seed, "realtime", first, number), self._cluster
        while True:
            arguments = (cluster.trainer.weights, seed, self._is_random(self._step))
            self._arrived.put_nowait(
                await cluster.workers[number].call(RolloutWorker.collect, *arguments)
            )
            seed = derive_seed(seed, "next")


@dataclass(frozen=True)
class HeldOut:
    """Deterministic episodes, from the same seeds each time."""

    config: EmbodiedConfig
    cluster: Cluster

    async def run(self, step: int) -> list[Group]:
        config, purpose = self.config, "film" if self.config.env.video else "evaluate"
        weights, seed = self.cluster.trainer.weights, derive_seed(config.run.seed, "eval")
        found = await play(self.cluster, weights, seed, held_out_seeds(config), purpose)
        if video := found[0].video:
            with replacing(config.run.dir / f"eval/step_{step:06d}.webp") as scratch:
                scratch.write_bytes(video)
        tallies = (tally for own in found for tally in own.episodes)
        return [Group([as_episode(tally, n)]) for n, tally in enumerate(tallies)]

    @staticmethod
    def measure(groups: list[Group], earlier: list[Metrics]) -> Metrics:
        figures = _figures(episodes_of(groups)) | {"episodes": len(groups)}
        return {f"eval/{name}": value for name, value in figures.items()}


def held_out_seeds(config: EmbodiedConfig) -> list[int]:
    """They do not depend on `run.seed`, so that runs can be compared."""
    return [episode_seed("eval", n) for n in range(config.env.eval_episodes)]


async def play(
    cluster: Cluster, weights: Weights, seed: int, episodes: list[int], purpose: str
) -> list[Collected]:
    """Shares whole episodes out among the workers, and keeps their order."""
    shares = zip(cluster.workers, _shares(episodes, len(cluster.workers)), strict=True)
    return await all_answers(
        worker.call(RolloutWorker.play, weights, derive_seed(seed, n), own, purpose)
        for n, (worker, own) in enumerate(shares)
        if own
    )


async def demonstrate(config: EmbodiedConfig, cluster: Cluster) -> list[Episode]:
    """Has the expert play, and gives its episodes to the trainer."""
    seed = derive_seed(config.run.seed, "demonstrations")
    seeds = [episode_seed(seed, n) for n in range(config.demonstrations.episodes)]
    found = await play(cluster, cluster.trainer.weights, seed, seeds, "demonstrate")
    await cluster.trainer.demonstrate([own.transitions for own in found if own.transitions])
    return [as_episode(tally) for own in found for tally in own.episodes]


def as_episode(tally: Tally, group: int | None = None) -> Episode:
    """By default its seed is its group, as those are shared by just the members of one."""
    success = {} if tally.success is None else {"success": float(tally.success)}
    metrics, group = {"length": tally.length, **success}, tally.seed if group is None else group
    return Episode({"seed": tally.seed}, group, [], tally.reward, metrics=metrics)


def step_metrics(groups: list[Group], step: int, trained: Metrics, synced: Metrics) -> Metrics:
    """The returns are those of the episodes that ended in the step, if any did."""
    figures = _figures(episodes := episodes_of(groups))
    metrics = {f"env/{name}": value for name, value in figures.items() if name != "reward"}
    if rewards := [reward for group in groups for reward in group.rewards]:
        metrics |= {"reward/mean": figures["reward"], "reward/std": pstdev(rewards)}
    if parts := [group.transitions for group in groups if isinstance(group, Segment)]:
        metrics["episodes/staleness"] = step - 1 - min(int(own.version[0]) for own in parts)
        metrics["env/interventions"] = sum(int(own.intervened.sum()) for own in parts)
    return metrics | {"episodes/total": len(episodes)} | trained


def _figures(episodes: list[Episode]) -> Metrics:
    if not episodes:
        return {}
    # An environment may speak of success only when there is one.
    names = dict.fromkeys(name for episode in episodes for name in episode.metrics)
    means = {name: fmean(e.metrics.get(name, 0.0) for e in episodes) for name in names}
    return {"reward": fmean(Group(episodes).rewards), **means}


def _shares(items: list[Any], count: int) -> list[list[Any]]:
    size = -(-len(items) // count)
    return [items[n * size :][:size] for n in range(count)]
