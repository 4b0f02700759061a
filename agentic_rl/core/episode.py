"""The record of what an agent did: turns of exact tokens, in episodes, in groups."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from agentic_rl.core.packed_list import PackedList
from agentic_rl.core.rewards import rewards_differ
from agentic_rl.core.routes import Routes
from agentic_rl.core.sampling import FinishReason, Image, Sample, SamplingSettings
from agentic_rl.core.spans import Ids, Span, SplicedIds, parts_of
from agentic_rl.runtime.redaction import redacted_error

Task = dict[str, Any]
Message = dict[str, Any]
Status = Literal["ok", "truncated", "failed"]
OVERFLOW = "context_overflow"  # the cause, if the context filled up and the agent then failed
POLICY = "policy"  # the role of a call that names none, and the model that `model.path` names


@dataclass(frozen=True)
class Turn:
    """One model call. The model saw all the ids of its ancestors, then `context_ids`."""

    parent: int | None  # an index into the episode's turns; None starts a branch
    context_ids: Ids | SplicedIds  # spliced if it repeats earlier turns, after a fork
    sampled_ids: Ids
    logprobs: list[float] | PackedList[float] | None  # None if a plugin did not sample the tokens
    version: int | None  # of the weights that sampled it, if known
    settings: SamplingSettings
    finish_reason: FinishReason
    message: Message
    version_changes: tuple[tuple[int, int], ...] = ()  # as in `Sample`
    reward: float = 0.0  # the part of the episode's that was earned here
    images: tuple[Image, ...] = ()  # those that `context_ids` has tokens for
    train: bool = True  # if not, its reply is only context for later turns
    has_own_cap: bool = False  # the agent chose its length limit, and so meant any cut
    routes: Routes | None = field(default=None, compare=False)  # as in `Sample`; never saved
    role: str = POLICY  # a turn's parent has the same
    model: str = POLICY  # that played the role, and whose tokenizer spells the ids

    @classmethod
    def of(
        cls,
        sample: Sample,
        parent: int | None,
        context_ids: list[int],
        settings: SamplingSettings,
        message: Message,
    ) -> "Turn":
        return cls(
            parent,
            context_ids,
            sample.ids,
            sample.logprobs,
            sample.version,
            settings,
            sample.finish_reason,
            message,
            sample.version_changes,
            routes=sample.routes,
        )

    @property
    def is_trainable(self) -> bool:
        """Whether a policy gradient may use it. That holds only for tokens that were sampled."""
        return self.train and not self.settings.is_greedy

    @property
    def stored_ids(self) -> list[Ids]:
        """The runs of its context and reply that are not spans of earlier turns."""
        parts = (*parts_of(self.context_ids), self.sampled_ids)
        return [part for part in parts if not isinstance(part, Span)]


@dataclass(frozen=True)
class Failure:
    cause: str  # a short name to count by, such as the exception's type
    detail: str

    def __post_init__(self) -> None:
        """Secrets are hidden here, as the driver may not know those of a worker."""
        object.__setattr__(self, "detail", redacted_error(self.detail))


@dataclass(frozen=True)
class Episode:
    """One attempt at a task. It has a reward or a failure, never both."""

    task: Task
    group: int
    turns: list[Turn]
    reward: float | None = None
    failure: Failure | None = None
    messages: list[Message] = field(default_factory=list)  # for reading; never trained on
    metrics: dict[str, float] = field(default_factory=dict)
    ran_out_of_context: bool = False
    reward_parts: dict[str, float] = field(default_factory=dict)  # they add up to the reward
    notes: dict[str, Any] = field(default_factory=dict)  # for the algorithm; not saved
    is_given: bool = False  # by the data: nothing was sampled, and the reward means nothing
    overflowed: bool = False  # and so could not grade itself: `grade_overflows` gave the reward
    # If it is empty, all roles share `reward`. Otherwise `reward` is that of the first role.
    role_rewards: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if (self.reward is None) == (self.failure is None):
            raise ValueError("an episode needs either a reward or a failure")

    @property
    def status(self) -> Status:
        if self.failure:
            return "failed"
        cut_short = any(t.finish_reason == "length" and not t.has_own_cap for t in self.turns)
        return "truncated" if cut_short or self.ran_out_of_context else "ok"

    @property
    def failed_by_overflow(self) -> bool:
        """Whether its failure is the model's own doing, and so no reason to retry or to stop."""
        return self.failure is not None and self.failure.cause == OVERFLOW

    @property
    def roles(self) -> list[str]:
        """The roles that have replied, in the order in which the agent first named them."""
        return list(dict.fromkeys(turn.role for turn in self.turns))

    @property
    def has_roles(self) -> bool:
        return bool(self.role_rewards) or any(turn.role != POLICY for turn in self.turns)

    @property
    def trained_roles(self) -> list[str]:
        return list(dict.fromkeys(turn.role for turn in self.turns if turn.train))

    def reward_of(self, role: str) -> float | None:
        """None if the episode has failed, or if the role neither has a reward nor shares one."""
        if self.role_rewards:
            return self.role_rewards.get(role)
        return self.reward if role in self.roles else None

    def training_only(self, is_wanted: Callable[[Turn], bool]) -> "Episode":
        """The other turns keep their places. Their routes go, as they may be another model's."""
        turns = [t if is_wanted(t) else replace(t, train=False, routes=None) for t in self.turns]
        return replace(self, turns=turns)

    def of_role(self, role: str) -> "Episode":
        """The episode as this role is to learn from it: with its own turns and its own reward."""
        own = self.training_only(lambda turn: turn.role == role)
        return replace(own, reward=self.role_rewards.get(role, self.reward), role_rewards={})

    def graded_as(self, other: "Episode | None") -> "Episode":
        """This failed episode with the other's reward, or with 0."""
        reward, parts = (other.reward, other.reward_parts) if other else (0.0, {})
        return replace(self, reward=reward, reward_parts=parts, failure=None)

    def without_versions(self) -> "Episode":
        """Returns it without weight versions, as another run's mean nothing in this one."""
        turns = [replace(turn, version=None, version_changes=()) for turn in self.turns]
        return replace(self, turns=turns)

    def without_routes(self) -> "Episode":
        return replace(self, turns=[replace(turn, routes=None) for turn in self.turns])

    def unconstrained(self) -> "Episode":
        """Returns it as if its replies had no schema, so that imitation scores all tokens."""

        def freed(turn: Turn) -> Turn:
            return replace(turn, settings=replace(turn.settings, constraint=None), logprobs=None)

        return replace(self, turns=[freed(t) if t.settings.constraint else t for t in self.turns])

    @property
    def sampled_tokens(self) -> int:
        return sum(len(turn.sampled_ids) for turn in self.turns)


@dataclass(frozen=True)
class Group:
    """Attempts at one task, which are compared with each other."""

    episodes: list[Episode]

    @property
    def graded(self) -> list[Episode]:
        return [episode for episode in self.episodes if not episode.failure]

    @property
    def rewards(self) -> list[float]:
        """The rewards of `graded`, in order."""
        return [episode.reward for episode in self.episodes if episode.reward is not None]

    @property
    def has_roles(self) -> bool:
        return any(episode.has_roles for episode in self.episodes)

    @property
    def has_signal(self) -> bool:
        """Whether its rewards differ. With roles, those of any role that is trained."""
        if not self.has_roles:
            return rewards_differ(self.rewards)
        return any(rewards_differ(self.rewards_of(role)) for role in self.trained_roles)

    @property
    def trained_roles(self) -> list[str]:
        return sorted({role for episode in self.graded for role in episode.trained_roles})

    def rewards_of(self, role: str) -> list[float]:
        """Returns the role's rewards in the graded episodes where it has a reply to train."""
        own = (e.reward_of(role) for e in self.graded if role in e.trained_roles)
        return [reward for reward in own if reward is not None]

    def by_role(self) -> list["Group"]:
        """A group for each trained role, so each has its own baseline. All have every episode."""
        if not self.has_roles:
            return [self]
        return [Group([e.of_role(role) for e in self.episodes]) for role in self.trained_roles]

    def for_training(self, *, with_greedy: bool) -> "Group":
        """The group with `Turn.train` set only on the turns that a method is to train.

        An episode that has none counts as failed, so that its reward is in no baseline either.
        """
        return Group([_for_training(episode, with_greedy) for episode in self.episodes])


def _for_training(episode: Episode, with_greedy: bool) -> Episode:
    turns = [t if with_greedy or t.is_trainable else replace(t, train=False) for t in episode.turns]
    if episode.failure or any(turn.train for turn in turns):
        return replace(episode, turns=turns)
    return replace(episode, reward=None, failure=Failure("untrained", "it has no reply to train"))


def lowest_graded(groups: list[Group], *, below: float = math.inf) -> Episode | None:
    """The episode with the lowest reward, if that is under `below`."""
    graded = (pair for group in groups for pair in zip(group.rewards, group.graded, strict=True))
    reward, episode = min(graded, key=lambda pair: pair[0], default=(below, None))
    return episode if reward < below else None


def grade_overflows(groups: list[Group]) -> list[Group]:
    """The training groups, with its group's lowest reward for each episode that overflowed.

    In a group that has no reward, they get 0, or the lowest of all the groups if that is lower.
    Where roles have rewards of their own, each gets its own lowest.
    """
    miss = lowest_graded(groups, below=0.0)

    def graded(episode: Episode, group: Group) -> Episode:
        if not episode.failed_by_overflow:
            return episode
        own = replace(episode.graded_as(lowest_graded([group]) or miss), overflowed=True)
        rivals = group.graded or [rival for other in groups for rival in other.graded]
        if not (known := [reward for e in rivals for reward in e.role_rewards.values()]):
            return own
        fallback = min(0.0, *known)
        lowest = {role: min(group.rewards_of(role), default=fallback) for role in own.trained_roles}
        return replace(own, role_rewards=lowest)

    return [Group([graded(episode, group) for episode in group.episodes]) for group in groups]
