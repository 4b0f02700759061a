"""TEMPO: train on short segments of long games, whose ends the same model values in words."""

import math
import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any

from torch import Tensor

from agentic_rl.algorithms.advantages import centred
from agentic_rl.config.schema import Config
from agentic_rl.core.episode import Episode, Group, Task
from agentic_rl.core.loop import Metrics
from agentic_rl.core.model import Roles
from agentic_rl.errors import UserError
from agentic_rl.methods.base import Experience, GradientMethod
from agentic_rl.methods.tempo.agent import ORDER_KEY, Order, Report, Verdict
from agentic_rl.runtime.seeds import derive_seed

_UNPARSED_REWARD = -1.0


@dataclass
class Tempo(GradientMethod):
    default_keys = {"loss": "importance_sampling"}
    used_keys = ("tempo",)
    needs_groups = needs_sampling_weights = True
    takes_plugins = takes_replay = takes_roles = can_be_stage = False

    # The newest states at which segments ended, each with its task.
    states: list[dict[str, Any]] = field(default_factory=list, init=False)
    _starts: list[dict[str, Any]] | None = field(default=None, init=False)  # of this step

    @classmethod
    def conflicts(cls, config: Config) -> Iterator[str]:
        yield from super().conflicts(config)
        if config.algorithm.max_draws > 1:
            yield "algorithm.max_draws above 1 drops groups by their rewards, which tempo cannot"

    def prepare(self, task: Task) -> Task:
        keys, rollout = self.config.tempo, self.config.rollout
        order = Order(keys.segment_turns, keys.value_samples, keys.critic_tokens, keys.max_return)
        if self.steps_done < keys.warmup_steps:
            return task | {ORDER_KEY: asdict(replace(order, warm_up_answers=rollout.group_size))}
        if self._starts is None:
            # Some games are new, or a full store would never let one begin.
            most = rollout.tasks_per_step - math.ceil(keys.fresh_share * rollout.tasks_per_step)
            rng = random.Random(derive_seed(self.config.run.seed, "tempo", self.steps_done))
            self._starts = rng.sample(self.states, min(most, len(self.states)))
        start: Task = self._starts.pop() if self._starts else {"task": task, "state": None}
        return start["task"] | {ORDER_KEY: asdict(replace(order, state=start["state"]))}

    def review(self, group: Group) -> Group:
        """A state is too long to save with every episode."""
        return Group([replace(e, task=_own_task(e)) for e in group.episodes])

    async def estimate(self, experience: Experience, roles: Roles) -> tuple[Tensor, Metrics]:
        self._starts, episodes, keys = None, experience.episodes, self.config.tempo
        is_warming_up = self.steps_done < keys.warmup_steps
        actors = experience.by_group(centred) * (not is_warming_up)
        by_turn = actors[:, None].repeat(1, max(len(episode.turns) for episode in episodes))
        errors: list[float | None] = []
        for rivals in _rival_verdicts(experience):
            errors += (found := [error for _, _, error in rivals])
            rewards = [_UNPARSED_REWARD if e is None else -e / keys.max_return for e in found]
            for (index, turn, _), advantage in zip(rivals, centred(rewards), strict=True):
                by_turn[index, turn] = advantage
        for episode in episodes:
            if end := _report(episode).end:
                self.states.append({"task": _own_task(episode), "state": end})
        self.states = self.states[-keys.stored_states :]
        columns = experience.batch.columns
        return by_turn[columns.episode, columns.turn], self._metrics(errors)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"states": self.states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.states = state["states"][-self.config.tempo.stored_states :]

    def _metrics(self, errors: list[float | None]) -> Metrics:
        parsed = [error for error in errors if error is not None]
        metrics: Metrics = {"tempo/states": len(self.states)}
        metrics["tempo/unparsed"] = 1 - len(parsed) / max(1, len(errors))
        return metrics | ({"tempo/critic_error": fmean(parsed)} if parsed else {})


def _rival_verdicts(experience: Experience) -> list[list[tuple[int, int, float | None]]]:
    """Those on each state, as their episode, their turn, and how far off they were."""
    rivals = defaultdict(list)
    means = experience.by_group(lambda rewards: [fmean(rewards)] * len(rewards)).tolist()
    for index, episode in enumerate(experience.episodes):
        for verdict in _report(episode).verdicts:
            is_own = verdict.outcome is not None
            target = means[index] if verdict.outcome is None else verdict.outcome
            error = None if verdict.value is None else abs(verdict.value - target)
            state = (index, verdict.boundary) if is_own else episode.group
            rivals[state].append((index, verdict.turn, error))
    return list(rivals.values())


def _report(episode: Episode) -> Report:
    if not (notes := episode.notes.get(ORDER_KEY)):
        if episode.overflowed:
            return Report()
        raise UserError("with tempo, the agent must return `await agentic_rl.play_segment(...)`")
    return Report([Verdict(**verdict) for verdict in notes["verdicts"]], notes["end"])


def _own_task(episode: Episode) -> Task:
    return {key: value for key, value in episode.task.items() if key != ORDER_KEY}
