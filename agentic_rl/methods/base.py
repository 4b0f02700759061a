"""What policy-gradient methods share. They differ in how they estimate advantages."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import accumulate, takewhile
from typing import Any

import torch
from torch import Tensor

from agentic_rl.agents.policy import Policy
from agentic_rl.algorithms import losses
from agentic_rl.algorithms.advantages import overlong_penalties
from agentic_rl.algorithms.critic import fit_critic
from agentic_rl.algorithms.losses import KlControl, Objective, PolicyLoss, kl_estimate
from agentic_rl.algorithms.rollout_correction import Correction
from agentic_rl.algorithms.updates import LrSchedule, PolicyUpdates, StreamedUpdate
from agentic_rl.batching.rows import to_batch
from agentic_rl.config.schema import Config
from agentic_rl.core.advantages import Advantages
from agentic_rl.core.batch import Batch, Columns
from agentic_rl.core.episode import POLICY, Episode, Group, Task
from agentic_rl.core.loop import Algorithm, Learned, Metrics, Rollouts
from agentic_rl.core.model import REFERENCE, Roles
from agentic_rl.errors import UserError
from agentic_rl.methods.config import Method
from agentic_rl.methods.registry import METHODS
from agentic_rl.methods.roles import check_roles
from agentic_rl.models.config import ModelSpec
from agentic_rl.runtime.load_object import load_function

_RESERVED_COLUMNS = Columns.__annotations__.keys() - {"old_logprobs", "old_values", "returns"}
_SEE_THE_STEP = {"review", "learn", "add_columns", "estimate", "update_others"}
_Placed = list[tuple[int, Group]]  # each with its place in the step, which a task's roles share


@dataclass(frozen=True)
class Experience:
    """The graded groups that a method learns from, with their batch and their rewards."""

    groups: list[Group]  # without their failed episodes; with roles, one for each task and role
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

    def by_role(self, function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        """Applies `function` to each role's part of `values`, which has one for each token."""
        roles = [episode.trained_roles[0] for episode in self.episodes]
        if len(distinct := dict.fromkeys(roles)) == 1:
            return function(values)
        result = torch.empty_like(values, dtype=torch.float64)
        for role in distinct:
            is_own = torch.tensor([own == role for own in roles])[self.batch.columns.episode]
            result[is_own] = function(values[is_own]).double()
        return result

    def on_tokens(self, of_episodes: Tensor) -> Tensor:
        """Each episode's value, on all its action tokens."""
        return of_episodes.float()[self.batch.columns.episode]

    def with_columns(self, **columns: Tensor) -> "Experience":
        shape = self.batch.columns.episode.shape
        if wrong := [name for name, column in columns.items() if column.shape[:1] != shape]:
            raise UserError(f"the column {wrong[0]} must have a value for each action token")
        return replace(self, batch=self.batch.with_columns(**columns))

    def with_token_rewards(self, added: Tensor) -> "Experience":
        columns = self.batch.columns
        rewards = self.rewards + columns.episode.bincount(added.double())
        return replace(
            self.with_columns(token_rewards=columns.token_rewards + added), rewards=rewards
        )


@dataclass(kw_only=True)
class GradientMethod(Method, Algorithm[Roles]):
    """A subclass's own fields are set by `algorithm.options`."""

    config: Config  # of its stage
    chat_model: Policy  # for its tokenizer and template; it samples nothing
    # Given a step's gap and number before any weight changes, so that it may stop the run cleanly.
    check_gap: Callable[[Metrics, int], None] = lambda metrics, step: None
    steps_done: int = 0  # also the version of the policy's weights
    steps_of_other_stages: int = 0  # among those
    _streamed: StreamedUpdate | None = field(default=None, init=False)  # the step under way

    def __init_subclass__(cls) -> None:
        """A subclass that estimates in its own way may well read the whole step."""
        since_declared = takewhile(lambda base: "is_groupwise" not in vars(base), cls.__mro__)
        if any(vars(base).keys() & _SEE_THE_STEP for base in since_declared):
            cls.is_groupwise = False

    @classmethod
    def models(cls, config: Config) -> dict[str, ModelSpec]:
        reference = {REFERENCE: ModelSpec()} if config.algorithm.kl_coef else {}
        return {POLICY: ModelSpec(trains=True), **reference}

    @classmethod
    def conflicts(cls, config: Config) -> Iterator[str]:
        own = (base for base in cls.__mro__ if base not in GradientMethod.__mro__)
        declared = {name for base in own for name in vars(base).get("__annotations__", ())}
        if taken := declared & {"config", "chat_model", "check_gap", "models", "update_critic"}:
            raise UserError(f"{cls.__name__} has a field {min(taken)}, as its base does; rename it")
        yield from super().conflicts(config)
        if cls.models(config).get(POLICY) != ModelSpec(trains=True):
            yield f"{cls.__name__}.models must add to those of super().models(config)"

    @classmethod
    def of(cls, config: Config, chat_model: Policy) -> "GradientMethod":
        """Returns the method that the config describes, having learned nothing."""
        keys, own = config.algorithm, {field.name for field in fields(cls)}
        options = {} if keys.name in METHODS.built_in else keys.options
        if unknown := options.keys() - (own - GradientMethod.__dataclass_fields__.keys()):
            raise UserError(f"algorithm.options: {cls.__name__} has no field {min(unknown)}")
        method = cls(config=config, chat_model=chat_model, **options)
        method._updates()  # so that a fault in the user's loss shows now
        return method

    @classmethod
    def can_stream(cls, config: Config) -> bool:
        return super().can_stream(config) and cls.update_others is GradientMethod.update_others

    def check_tasks(self, tasks: Sequence[Task], place_of_row: Callable[[int], str]) -> None:
        """Raises for a task that it could not learn from. It is called before the run starts."""

    def given_episodes(self) -> Rollouts:
        """Returns the source of a supervised method's episodes."""
        raise NotImplementedError

    @abstractmethod
    async def estimate(self, experience: Experience, roles: Roles) -> tuple[Tensor, Metrics]:
        """An advantage for each action token, and figures to log."""

    async def add_columns(self, experience: Experience, roles: Roles) -> dict[str, Tensor]:
        """Further values for each action token, by name, for `estimate` and the losses to read."""
        return {}

    async def update_others(self, experience: Experience, roles: Roles) -> Metrics:
        """Update any model beside the policy, such as a critic. It follows the policy's update."""
        return {}

    async def update_critic(self, experience: Experience, roles: Roles, role: str) -> Metrics:
        """Fits a critic to the columns `returns` and `old_values`, as the `critic` section says."""
        return await fit_critic(roles[role], experience.batch, self.config.critic, role)

    @property
    def trains_greedy(self) -> bool:
        """A policy gradient holds only for sampled tokens, but imitation holds for any."""
        return self.is_supervised

    @cached_property
    def kl(self) -> KlControl:
        keys = self.config.algorithm
        in_reward, estimator = keys.kl_in == "reward", keys.kl_estimator
        estimator = ("k1" if in_reward else "k3") if estimator == "auto" else estimator
        return KlControl(keys.kl_coef, estimator, in_reward, keys.kl_target, keys.kl_horizon)

    @cached_property
    def policy_objective(self) -> Objective:
        keys = self.config.algorithm
        return {
            "ppo": losses.Clipped(keys.clip_low, keys.clip_high, keys.dual_clip),
            "gspo": losses.SequenceClipped(keys.clip_low, keys.clip_high, keys.dual_clip),
            "cispo": losses.Cispo(keys.clip_low, keys.clip_high),
            "importance_sampling": losses.ImportanceSampling(),
            "cross_entropy": losses.CrossEntropy(),
            "jsd": losses.Divergence(),
        }.get(keys.loss) or losses.CustomObjective(load_function(keys.loss, "algorithm.loss"))

    def wants(self, group: Group) -> bool:
        """Whether to train on the group.

        It goes by the agent's own rewards, as a penalty would make any group's differ.
        """
        return self.config.algorithm.max_draws == 1 or group.has_signal

    async def accumulate(self, groups: dict[int, Group], roles: Roles) -> None:
        if not (wanted := self._wanted(self._for_training(groups))):
            return
        _, batch, metrics = await self._estimated(Experience.of([g for _, g in wanted]), roles)
        places = [place for place, group in wanted for _ in group.graded]
        self._streamed = self._streamed or StreamedUpdate(self._updates(), self.steps_done)
        await self._streamed.add(batch, places, metrics, roles)

    async def learn(self, groups: list[Group], roles: Roles) -> Learned:
        kept = self._wanted(ready := self._for_training(dict(enumerate(groups))))
        wanted, graded = [group for _, group in kept], sum(len(group.graded) for group in groups)
        streamed, self._streamed = self._streamed, None
        if streamed:
            learned = await streamed.finish(roles, self._lr())
            learned = self._with_kl_adapted(learned, sum(len(group.graded) for group in wanted))
        elif wanted:
            learned = await self._learn_from(Experience.of(wanted), roles)
        else:
            learned = await self._leave_as_it_is(Experience.of([g for _, g in ready]).batch, roles)
        self.steps_done += 1
        assert learned.advantages
        return Learned(
            learned.metrics
            | {"episodes/untrained": graded - len(set(_episode_places(ready, groups)))}
            | ({"groups/kept": len(dict(kept))} if self.config.algorithm.max_draws > 1 else {}),
            learned.advantages.renumbered(_episode_places(kept, groups)),
        )

    def state_dict(self) -> dict[str, Any]:
        return {"steps_done": self.steps_done} | (
            {"kl_coef": self.kl.coef} if self.kl.target else {}
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_done = state["steps_done"]
        if self.kl.target:
            self.kl.coef = state.get("kl_coef", self.kl.coef)

    def _for_training(self, groups: dict[int, Group]) -> _Placed:
        """Each role of a group becomes a group of its own, and so has its own baseline."""
        ready: _Placed = []
        for place, whole in groups.items():
            check_roles(whole, self.config.algorithm.name, takes_roles=self.takes_roles)
            for group in whole.by_role():
                own = group.for_training(with_greedy=self.trains_greedy)
                if self.is_supervised:  # under a mask, the model would not learn the format itself
                    own = Group([episode.unconstrained() for episode in own.episodes])
                ready.append((place, own))
        return ready

    def _wanted(self, ready: _Placed) -> _Placed:
        return [(place, group) for place, group in ready if group.graded and self.wants(group)]

    def _for_update(self, experience: Experience) -> Batch:
        return experience.batch

    async def _learn_from(self, experience: Experience, roles: Roles) -> Learned:
        experience, batch, metrics = await self._estimated(experience, roles)
        if self.steps_done - self.steps_of_other_stages < self._idle_steps:
            idle = await self._updates().compare_only(batch, roles, self.steps_done)
            learned = idle.with_metrics(metrics)
        else:
            learned = await self._updates().run(batch, roles, self._lr(), self.steps_done)
            learned = replace(learned, metrics=metrics | learned.metrics)
            learned = self._with_kl_adapted(learned, len(experience.rewards))
        return learned.with_metrics(await self.update_others(experience, roles))

    async def _estimated(
        self, experience: Experience, roles: Roles
    ) -> tuple[Experience, Batch, Metrics]:
        """Returns it with its penalties and columns, and the batch with its advantages."""
        experience, metrics = await self._penalised(experience, roles)
        columns = await self.add_columns(experience, roles)
        if taken := columns.keys() & _RESERVED_COLUMNS:
            raise UserError(f"add_columns: every method has a column {min(taken)}; rename yours")
        experience = experience.with_columns(**{n: c.detach() for n, c in columns.items()})
        advantages, own = await self.estimate(experience, roles)
        batch = self._for_update(experience).with_columns(advantages=advantages.detach().float())
        if advantages.shape != batch.columns.episode.shape:
            raise ValueError(f"{type(self).__name__}.estimate must give one advantage a token")
        return experience, batch, metrics | own

    @property
    def _idle_steps(self) -> int:
        """The first steps may train only a critic. The learning rate's schedule skips them."""
        return self.config.critic.warmup_steps if self.config.has_critic else 0

    def _lr(self) -> float:
        keys, steps = self.config.trainer, self.config.run.steps - self._idle_steps
        schedule = LrSchedule(keys.lr, steps, keys.warmup_steps, keys.lr_schedule, keys.min_lr)
        return schedule.at(self.steps_done + 1 - self._idle_steps)

    def _with_kl_adapted(self, learned: Learned, episodes: int) -> Learned:
        if self.kl.target and "policy/kl" in learned.metrics:
            learned = learned.with_metrics({"policy/kl_coef": self.kl.coef})
            self.kl.adapt(learned.metrics["policy/kl"], episodes)
        return learned

    async def _leave_as_it_is(self, batch: Batch, roles: Roles) -> Learned:
        if not batch.rows:
            return Learned({"tokens/trained": 0}, Advantages.none())
        idle = await self._updates().compare_only(batch, roles, self.steps_done)
        return idle.with_metrics({"tokens/trained": 0})

    async def _penalised(self, experience: Experience, roles: Roles) -> tuple[Experience, Metrics]:
        metrics, limit = {}, self.config.rollout.reply_tokens
        if overlong := math.ceil(self.config.algorithm.overlong_share * limit):
            penalties = overlong_penalties(experience.episodes, overlong, limit)
            experience = replace(experience, rewards=experience.rewards + penalties)
            metrics["reward/overlong"] = float(penalties.mean())
        if self.kl.coef and self.kl.in_reward:
            old = (await roles.policy.score(experience.batch)).outputs.logprobs
            reference = (await roles[REFERENCE].score(experience.batch)).outputs.logprobs
            kl = kl_estimate(old, reference, self.kl.estimator)
            experience = experience.with_columns(old_logprobs=old).with_token_rewards(
                -self.kl.coef * kl
            )
            metrics["policy/kl"] = float(kl.mean())
        return experience, metrics

    def _updates(self) -> PolicyUpdates:
        config, keys, kl = self.config, self.config.algorithm, self.kl
        correction = config.correction.model_copy(update={"mode": config.correction_mode})
        is_corrected = correction.mode != "none" or correction.veto != "none"
        kl_coef = 0.0 if kl.in_reward else kl.coef
        return PolicyUpdates(
            PolicyLoss(self.policy_objective, kl_coef, kl.estimator, keys.entropy_coef),
            keys.aggregation,
            keys.updates_per_batch,
            keys.epochs_per_batch,
            Correction(correction) if is_corrected else None,
            config.rollout.reply_tokens,
            self.check_gap,
            corrects_in_loss=config.corrects_bfloat16,
        )


def _episode_places(some: _Placed, groups: list[Group]) -> list[int]:
    """Where each graded episode of `some` stands among all those of the step's `groups`."""
    firsts = list(accumulate((len(group.episodes) for group in groups), initial=0))
    return [firsts[p] + n for p, own in some for n, e in enumerate(own.episodes) if not e.failure]
