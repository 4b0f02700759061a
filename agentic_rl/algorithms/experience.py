"""What a method learns from in one step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from agentic_rl.batching.rows import to_batch
from agentic_rl.core.batch import Batch
from agentic_rl.core.episode import Episode, Group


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
