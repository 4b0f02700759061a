"""What both kinds of reward model take and give, and adding their scores to a group's rewards."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from agentic_rl.agents.group_reward import regraded
from agentic_rl.agents.outcome import Grade
from agentic_rl.chat_models import PolicySettings
from agentic_rl.core.episode import Episode, Failure, Group, Message
from agentic_rl.core.rewards import is_trainable_reward
from agentic_rl.errors import UserError
from agentic_rl.reward_model.config import RewardModelConfig
from agentic_rl.rewards.judge import without_thoughts
from agentic_rl.samplers.backend import SamplerSettings

NAME = "reward_model"  # of its part of a reward, and of the failures that it causes
Score = float | Failure


@dataclass(frozen=True)
class RewardModelSettings:
    config: RewardModelConfig
    folder: Path
    text: PolicySettings  # for its own tokenizer, template and context
    engine: SamplerSettings  # of which a scoring model uses only the device and the type


class Case(NamedTuple):
    messages: list[Message]
    reference: Any = None


class RewardModel(Protocol):
    @property
    def is_dead(self) -> bool:
        """Whether it has lost a process of its own."""
        ...

    async def score(self, cases: list[Case]) -> list[Score]:
        """A case that it cannot score is a failure. A fault of its own is raised."""
        ...

    async def sleep(self) -> None:
        """Give up the devices' memory."""
        ...

    async def wake(self) -> None: ...

    async def close(self) -> None: ...


def cases_of(group: Group, config: RewardModelConfig) -> list[Case]:
    """Returns a case for each graded episode."""
    column = config.reference_column
    if any(episode.role_rewards for episode in group.graded):
        raise UserError(
            "reward_model.path gives an episode one score, so the agent cannot return a reward "
            "for each role; return one number, or let a model in roles.models be the judge"
        )
    if any(not episode.messages for episode in group.graded):
        raise UserError("reward_model.path needs a plugin's trajectories to have chat_completions")
    return [Case(without_thoughts(e.messages), column and e.task.get(column)) for e in group.graded]


def with_scores(group: Group, scores: list[Score], weight: float) -> Group:
    def outcome(episode: Episode, own: float, score: Score) -> Grade | Failure:
        if isinstance(score, Failure):
            return score
        if not is_trainable_reward(total := own + weight * score):
            return Failure(NAME, f"the reward model gave the score {score}")
        return Grade(total, (episode.reward_parts or {"agent": own}) | {NAME: weight * score})

    return regraded(group, list(map(outcome, group.graded, group.rewards, scores)))
