"""The record of what an agent did: turns of exact tokens, in episodes, in groups."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from agentic_rl.core.packed_list import PackedList
from agentic_rl.core.routes import Routes
from agentic_rl.core.sampling import FinishReason, Image, Sample, SamplingSettings
from agentic_rl.core.spans import Ids, Span, SplicedIds, parts_of
from agentic_rl.runtime.redaction import redacted_error

Task = dict[str, Any]
Message = dict[str, Any]
Status = Literal["ok", "truncated", "failed"]
OVERFLOW = "context_overflow"  # the cause, if the context filled up and the agent then failed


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

    def graded_as(self, other: "Episode | None") -> "Episode":
        """This failed episode with the other's reward, or with 0."""
        reward, parts = (other.reward, other.reward_parts) if other else (0.0, {})
        return replace(self, reward=reward, reward_parts=parts, failure=None)

    def without_versions(self) -> "Episode":
        """For an episode from another run, whose version numbers mean nothing in this one."""
        turns = [replace(turn, version=None, version_changes=()) for turn in self.turns]
        return replace(self, turns=turns)

    def without_routes(self) -> "Episode":
        return replace(self, turns=[replace(turn, routes=None) for turn in self.turns])

    def unconstrained(self) -> "Episode":
        """For imitation: its replies as if they had no schema, to be scored among all tokens."""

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
    """
    miss = lowest_graded(groups, below=0.0)

    def graded(episode: Episode, lowest: Episode | None) -> Episode:
        if not episode.failed_by_overflow:
            return episode
        return replace(episode.graded_as(lowest), overflowed=True)

    lowest = (lowest_graded([group]) or miss for group in groups)
    return [
        Group([graded(episode, own) for episode in group.episodes])
        for group, own in zip(groups, lowest, strict=True)
    ]
