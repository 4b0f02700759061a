"""A small verifiers taskset that needs no download, in the place of one from the hub."""

import random
import re
from collections.abc import Iterator

import verifiers.v1 as vf

__all__ = ["SortTaskset"]
WORDS = ("apple", "bread", "cloud", "dance", "eagle", "flame", "grape", "house", "lemon", "river")


class SortData(vf.TaskData):
    words: list[str]


class SortTask(vf.Task[SortData]):
    @vf.reward
    async def in_order(self, trace: vf.Trace) -> float:
        """The share of places that have the right word."""
        said, right = re.findall(r"[a-z]+", trace.last_reply.lower()), sorted(self.data.words)
        return sum(a == b for a, b in zip(said, right, strict=False)) / max(len(said), len(right))


class SortConfig(vf.TasksetConfig):
    words: int = 3


class SortTaskset(vf.Taskset[SortTask, SortConfig]):
    INFINITE = True

    def load(self) -> Iterator[SortTask]:
        draws = random.Random(0)
        while True:
            words = draws.sample(WORDS, self.config.words)
            prompt = f"Put these words in alphabetical order: {', '.join(words)}"
            yield SortTask(SortData(prompt=prompt, words=words), self.config.task)
