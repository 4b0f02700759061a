"""What policy-gradient methods share. They differ in how they estimate advantages."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from agentic_rl.algorithms.advantages import OverlongPenalty, is_mixed
from agentic_rl.algorithms.losses import KlControl, kl_estimate
from agentic_rl.algorithms.updates import LrSchedule, PolicyUpdates
from agentic_rl.batching.rows import to_batch
from agentic_rl.core.advantages import Advantages
from agentic_rl.core.batch import Batch
from agentic_rl.core.episode import Episode, Group
from agentic_rl.core.loop import Algorithm, Learned, Metrics
from agentic_rl.core.model import Roles


@dataclass(frozen=True)
class Experience:
    groups: list[Group]  # without their failed episodes
    batch: Batch
    rewards: Tensor  # of each episode, after any penalty

    @classmethod
    def of(cls, groups: list[Group]) -> "Experience":
        episodes = [episode for group in groups for episode in group.graded]
        rewards = torch.tensor([episode.reward for episode in episodes], dtype=torch.float64)
        return cls([Group(g.graded) for g in groups if g.graded], to_batch(episodes), rewards)

    @property
    def episodes(self) -> list[Episode]:
        return [episode for group in self.groups for episode in group.episodes]

    def by_group(self, function: Callable[[list[float]], Sequence[float]]) -> Tensor:
        """`function` makes a value for each of a group's rewards. Returns one for each episode."""
        parts = self.rewards.split([len(group.episodes) for group in self.groups])
        values = [value for part in parts for value in function(part.tolist())]
        return torch.tensor(values, dtype=torch.float64)

    def on_tokens(self, of_episodes: Tensor) -> Tensor:
        """Each episode's value, on all its action tokens."""
        return of_episodes.float()[self.batch.columns.episode]

    def with_columns(self, **columns: Tensor) -> "Experience":
        return replace(self, batch=self.batch.with_columns(**columns))

    def with_token_rewards(self, added: Tensor) -> "Experience":
        columns = self.batch.columns
        assert columns.token_rewards is not None
        rewards = self.rewards + columns.episode.bincount(added.double())
        return replace(
            self.with_columns(token_rewards=columns.token_rewards + added), rewards=rewards
        )


@dataclass
class GradientMethod(Algorithm[Roles]):
    trains_greedy: ClassVar[bool] = False  # a policy gradient holds only for sampled tokens

    updates: PolicyUpdates
    schedule: LrSchedule
    idle_steps: int = 0  # its own, before it first updates the policy; the schedule skips them
    kl: KlControl = field(default_factory=KlControl)
    overlong: OverlongPenalty | None = None
    only_mixed_groups: bool = False
    steps_done: int = 0  # also the version of the policy's weights
    steps_of_other_stages: int = 0  # among those

    @abstractmethod
    async def estimate(self, experience: Experience, roles: Roles) -> tuple[Tensor, Metrics]:
        """An advantage for each action token, and figures to log."""

    async def add_columns(self, experience: Experience, roles: Roles) -> dict[str, Tensor]:
        """Further values for each action token, by name, for `estimate` and the losses to read."""
        return {}

    async def update_others(self, experience: Experience, roles: Roles) -> Metrics:
        """Update any model beside the policy, such as a critic. It follows the policy's update."""
        return {}

    def wants(self, group: Group) -> bool:
        return is_mixed(group) or not self.only_mixed_groups

    async def learn(self, groups: list[Group], roles: Roles) -> Learned:
        graded = sum(len(group.graded) for group in groups)
        groups = [group.for_training(with_greedy=self.trains_greedy) for group in groups]
        untrained = graded - sum(len(group.graded) for group in groups)
        if wanted := [group for group in groups if group.graded and self.wants(group)]:
            learned = await self._learn_from(Experience.of(wanted), roles)
        else:
            learned = await self._leave_as_it_is(Experience.of(groups).batch, roles)
        self.steps_done += 1
        assert learned.advantages
        return Learned(
            learned.metrics
            | {"episodes/untrained": untrained}
            | ({"groups/kept": len(wanted)} if self.only_mixed_groups else {}),
            learned.advantages.renumbered(self._places_of_wanted(groups)),
        )

    def state_dict(self) -> dict[str, Any]:
        return {"steps_done": self.steps_done} | (
            {"kl_coef": self.kl.coef} if self.kl.target else {}
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_done = state["steps_done"]
        if self.kl.target:
            self.kl.coef = state.get("kl_coef", self.kl.coef)

    def _for_update(self, experience: Experience) -> Batch:
        return experience.batch

    def _places_of_wanted(self, groups: list[Group]) -> list[int]:
        """Where each episode that is learned from stands among them all."""
        kept: list[bool] = []
        for group in groups:
            is_wanted = self.wants(group)
            kept += (is_wanted and not episode.failure for episode in group.episodes)
        return [place for place, is_kept in enumerate(kept) if is_kept]

    async def _learn_from(self, experience: Experience, roles: Roles) -> Learned:
        experience, metrics = await self._penalised(experience, roles)
        experience = experience.with_columns(**await self.add_columns(experience, roles))
        advantages, own = await self.estimate(experience, roles)
        batch = self._for_update(experience).with_columns(advantages=advantages.detach().float())
        if advantages.shape != batch.columns.episode.shape:
            raise ValueError(f"{type(self).__name__}.estimate must give one advantage a token")
        learned = await self._update_policy(batch, roles, metrics | own)
        return learned.with_metrics(await self.update_others(experience, roles))

    async def _update_policy(self, batch: Batch, roles: Roles, metrics: Metrics) -> Learned:
        if self.steps_done - self.steps_of_other_stages < self.idle_steps:
            idle = await self.updates.compare_only(batch, roles, self.steps_done)
            return idle.with_metrics(metrics)
        lr = self.schedule.at(self.steps_done + 1 - self.idle_steps)
        learned = await self._updates_with_kl().run(batch, roles, lr, self.steps_done)
        metrics |= learned.metrics
        if self.kl.target and "policy/kl" in metrics:
            metrics["policy/kl_coef"] = self.kl.coef
            self.kl.adapt(metrics["policy/kl"], len(batch.columns.episode.unique()))
        return learned.with_metrics(metrics)

    async def _leave_as_it_is(self, batch: Batch, roles: Roles) -> Learned:
        if not batch.rows:
            return Learned({"tokens/trained": 0}, Advantages.none())
        idle = await self.updates.compare_only(batch, roles, self.steps_done)
        return idle.with_metrics({"tokens/trained": 0})

    async def _penalised(self, experience: Experience, roles: Roles) -> tuple[Experience, Metrics]:
        metrics = {}
        if self.overlong:
            penalties = self.overlong.of(experience.episodes)
            experience = replace(experience, rewards=experience.rewards + penalties)
            metrics["reward/overlong"] = float(penalties.mean())
        if self.kl.coef and self.kl.in_reward:
            assert roles.reference
            old = (await roles.policy.score(experience.batch)).outputs.logprobs
            reference = (await roles.reference.score(experience.batch)).outputs.logprobs
            kl = kl_estimate(old, reference, self.kl.estimator)
            experience = experience.with_columns(old_logprobs=old).with_token_rewards(
                -self.kl.coef * kl
            )
            metrics["policy/kl"] = float(kl.mean())
        return experience, metrics

    def _updates_with_kl(self) -> PolicyUpdates:
        if self.kl.in_reward:
            return self.updates
        loss = replace(self.updates.loss, kl_coef=self.kl.coef, kl_estimator=self.kl.estimator)
        return replace(self.updates, loss=loss)
