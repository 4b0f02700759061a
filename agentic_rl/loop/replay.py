"""Saved episodes as a feed: each file is one step."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from agentic_rl.agents.policy import Policy
from agentic_rl.agents.roles_config import RolesConfig
from agentic_rl.core.episode import POLICY, Episode, Group, Turn
from agentic_rl.core.rewards import REWARD_RULE, is_trainable_reward
from agentic_rl.errors import UserError
from agentic_rl.loop.episode_json import from_json
from agentic_rl.loop.feed import Feed, OnFinished

_NO_TOKENS = "the episode has no sampled tokens"


def replay_files(source: Path) -> list[Path]:
    """One file, or those of a run directory or its `episodes` folder."""
    folder = source / "episodes" if (source / "episodes").is_dir() else source
    return [source] if source.is_file() else sorted(folder.glob("step_*.jsonl"))


@dataclass
class ReplayFeed(Feed):
    files: list[Path]
    decode: Callable[[list[int]], str]
    vocabulary_size: int
    taken: int = 0  # files
    roles: RolesConfig = field(default_factory=RolesConfig)
    others: Mapping[str, Policy] = field(default_factory=dict)  # the other models that are trained
    task_count = None

    def admit(self, steps: Sequence[int]) -> None:
        """There is nothing to start."""

    async def take(self, on_finished: OnFinished | None = None) -> list[Group]:
        file, groups = self.files[self.taken], defaultdict(list)
        for number, line in enumerate(file.read_bytes().splitlines(), start=1):
            if line.strip():
                episode = self._episode(line, f"{file}, line {number}")
                groups[episode.group].append(episode)
        if not groups:
            raise UserError(f"{file} holds no episodes")
        self.taken += 1
        return list(map(Group, groups.values()))

    def close(self) -> None:
        """Nothing is under way."""

    def _episode(self, line: bytes, place: str) -> Episode:
        try:
            episode = from_json(json.loads(line))
            problem = None if episode.failure else self._problem(episode)
        except (ValueError, KeyError, TypeError) as error:
            problem = f"not a saved episode ({error!r})"
        if problem:
            raise UserError(f"{place}: {problem}")
        return replace(
            episode, turns=list(map(self._with_own_model, episode.turns))
        ).without_versions()

    def _with_own_model(self, turn: Turn) -> Turn:
        """This run's config says which model learns from a role, whichever model played it."""
        model = self.roles.listed.get(turn.role, POLICY)
        if not (turn.train and self.roles.trains(model)):
            return replace(turn, train=False)
        return replace(turn, model=model)

    def _problem(self, episode: Episode) -> str | None:
        turns, rewards = episode.turns, [episode.reward, *episode.role_rewards.values()]
        if not turns:
            return _NO_TOKENS
        if not all(reward is not None and is_trainable_reward(reward) for reward in rewards):
            return REWARD_RULE
        if any(t.parent is not None and not 0 <= t.parent < n for n, t in enumerate(turns)):
            return "a turn's parent must come before it"
        if any(t.parent is not None and turns[t.parent].role != t.role for t in turns):
            return "a turn's parent must have its role"
        roles = episode.trained_roles if episode.has_roles else [POLICY]
        return next(filter(None, (self._problem_of(role, episode) for role in roles)), None)

    def _problem_of(self, role: str, episode: Episode) -> str | None:
        try:
            model = self.roles.model_of(role)
        except ValueError as error:
            return str(error)
        if not self.roles.trains(model):
            return None
        turns = [turn for turn in episode.turns if turn.role == role]
        if not all(turn.sampled_ids for turn in turns):
            return _NO_TOKENS
        if episode.reward_of(role) is None:
            return f"it has no reward for the role {role}"
        decode, size, whose = self.decode, self.vocabulary_size, "this model's tokenizer"
        if own := self.others.get(model):
            decode, size, whose = own.codec.decode, own.vocabulary_size, f"{model}'s tokenizer"
        ids = [id for turn in turns for run in turn.stored_ids for id in run]
        said = turns[0].message.get("content") or ""
        first = [*turns[0].context_ids, *turns[0].sampled_ids]  # a prefill is in the context
        is_ours = 0 <= min(ids) <= max(ids + first) < size and (
            "tool_calls" in turns[0].message or _is_within(said, decode(first))
        )
        return None if is_ours else f"its ids do not spell its text in {whose}"


def _is_within(answer: str, written: str) -> bool:
    """Whether the answer was written, whole or line by line as in gpt-oss's several messages."""
    return answer in written or all(line in written for line in answer.splitlines())
