"""Which tokens a step trained, and with what advantages."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Advantages:
    """A step's advantages, as runs of equal values, since a turn's tokens mostly share one.

    A turn that is not listed was not trained, and nor was a token whose value is NaN.
    """

    # For each turn:
    episode: NDArray[np.int32]
    turn: NDArray[np.int32]
    first_run: NDArray[np.int64]  # with one more at the end
    # For each run:
    value: NDArray[np.float32]
    length: NDArray[np.int32]

    @classmethod
    def of_tokens(
        cls, episode: NDArray[np.int64], turn: NDArray[np.int64], value: NDArray[np.float32]
    ) -> "Advantages":
        """A turn's tokens must stand together."""
        begins_turn = _differs(episode) | _differs(turn)
        runs = np.flatnonzero(begins_turn | _differs(value))
        return cls(
            episode[begins_turn].astype(np.int32),
            turn[begins_turn].astype(np.int32),
            np.append(np.flatnonzero(begins_turn[runs]), len(runs)),
            value[runs],
            np.diff(runs, append=len(value)).astype(np.int32),
        )

    @classmethod
    def none(cls) -> "Advantages":
        return cls.of_tokens(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float32))

    @classmethod
    def joined(cls, parts: list["Advantages"]) -> "Advantages":
        episode, turn, value, length = (
            np.concatenate([getattr(part, name) for part in parts])
            for name in ("episode", "turn", "value", "length")
        )
        runs = np.concatenate([[0], *(np.diff(part.first_run) for part in parts)])
        return cls(episode, turn, runs.cumsum(), value, length)

    def renumbered(self, episodes: list[int]) -> "Advantages":
        return replace(self, episode=np.array(episodes, np.int32)[self.episode])

    def of_episode(self, episode: int) -> dict[int, NDArray[np.float32]]:
        """Returns an episode's advantages by turn, with a value for each sampled token."""
        found = {}
        for index in np.flatnonzero(self.episode == episode):
            runs = slice(*self.first_run[index : index + 2])
            found[int(self.turn[index])] = self.value[runs].repeat(self.length[runs])
        return found

    def save(self, file: Path) -> None:
        with file.open("wb") as opened:
            np.savez(opened, format_version=FORMAT_VERSION, **vars(self))

    @classmethod
    def load(cls, file: Path) -> "Advantages":
        with np.load(file) as saved:
            arrays = dict(saved)
        if (version := arrays.pop("format_version")) != FORMAT_VERSION:
            raise ValueError(f"it has format {version}; upgrade agentic_rl to read it")
        return cls(**arrays)


def _differs(values: NDArray[np.generic]) -> NDArray[np.bool_]:
    """Returns whether each value differs from the one before it."""
    differs = np.ones(len(values), bool)
    differs[1:] = values[1:] != values[:-1]
    return differs
