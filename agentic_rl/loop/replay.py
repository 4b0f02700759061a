"""Saved episodes as a feed: each file is one step."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from agentic_rl.core.episode import Episode, Group
from agentic_rl.core.rewards import REWARD_RULE, is_trainable_reward
from agentic_rl.errors import UserError
from agentic_rl.loop.episode_json import from_json
from agentic_rl.loop.feed import Feed, OnFinished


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
        return episode.without_versions()

    def _problem(self, episode: Episode) -> str | None:
        turns = episode.turns
        if not turns or not all(turn.sampled_ids for turn in turns):
            return "the episode has no sampled tokens"
        if episode.reward is None or not is_trainable_reward(episode.reward):
            return REWARD_RULE
        if any(t.parent is not None and not 0 <= t.parent < n for n, t in enumerate(turns)):
            return "a turn's parent must come before it"
        ids = [id for turn in turns for run in turn.stored_ids for id in run]
        said = turns[0].message.get("content") or ""
        first = [*turns[0].context_ids, *turns[0].sampled_ids]  # a prefill is in the context
        is_ours = 0 <= min(ids) <= max(ids) < self.vocabulary_size and (
            "tool_calls" in turns[0].message or _is_within(said, self.decode(first))
        )
        return None if is_ours else "its ids do not spell its text in this model's tokenizer"


def _is_within(answer: str, written: str) -> bool:
    """Whether the answer was written, whole or line by line as in gpt-oss's several messages."""
    return answer in written or all(line in written for line in answer.splitlines())
