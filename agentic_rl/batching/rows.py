"""From episodes to rows: one for each branch, with every sampled token trained exactly once."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from agentic_rl.core.batch import Batch, Columns, Row
from agentic_rl.core.episode import Episode, Turn


def to_batch(episodes: Sequence[Episode]) -> Batch:
    rows: list[Row] = []
    owners: list[tuple[int, int]] = []
    trained: list[Turn] = []
    for owner, episode in enumerate(episodes):
        for row, indices in _branches(episode.turns):
            rows.append(row)
            trained += [episode.turns[index] for index in indices]
            owners += [(owner, index) for index in indices]
    lengths = torch.tensor([len(turn.sampled_ids) for turn in trained], dtype=torch.long)
    temperatures = [turn.settings.logprob_temperature for turn in trained]
    logprobs = [turn.logprobs or [math.nan] * len(turn.sampled_ids) for turn in trained]
    episode_of, turn_of = torch.tensor(owners, dtype=torch.long).view(-1, 2).T
    columns = Columns(
        episode=episode_of.repeat_interleave(lengths),
        turn=turn_of.repeat_interleave(lengths),
        temperature=torch.tensor(temperatures, dtype=torch.float).repeat_interleave(lengths),
        sampler_logprobs=torch.from_numpy(_joined(logprobs, np.float32)),
        sampler_version=_versions(trained, lengths),
        token_rewards=_on_last_tokens([turn.reward for turn in trained], lengths),
    )
    return Batch(rows, columns)


def _joined(parts: list[list[Any]], dtype: type) -> NDArray[Any]:
    return np.fromiter(chain.from_iterable(parts), dtype, sum(map(len, parts)))


def _versions(turns: list[Turn], lengths: torch.Tensor) -> torch.Tensor:
    firsts = [-1 if turn.version is None else turn.version for turn in turns]
    column = torch.tensor(firsts, dtype=torch.long).repeat_interleave(lengths)
    for turn, stop in zip(turns, lengths.cumsum(0).tolist(), strict=True):
        for first, version in turn.version_changes:
            column[stop - len(turn.sampled_ids) + first : stop] = version
    return column


def _on_last_tokens(values: list[float], lengths: torch.Tensor) -> torch.Tensor:
    column = torch.zeros(int(lengths.sum()))
    return column.index_add(0, lengths.cumsum(0) - 1, torch.tensor(values, dtype=torch.float))


def _branches(turns: list[Turn]) -> Iterator[tuple[Row, list[int]]]:
    """A row for each leaf, with the turns it trains: those that no earlier row has."""
    parents = {turn.parent for turn in turns}
    claimed: set[int] = set()
    for leaf in range(len(turns)):
        if leaf in parents:
            continue
        path = _path_to(leaf, turns)
        parts = [
            ids for index in path for ids in (turns[index].context_ids, turns[index].sampled_ids)
        ]
        ends = list(accumulate(map(len, parts)))
        spans = zip(path, ends[::2], ends[1::2], strict=True)
        actions = {
            index: np.arange(start, stop) for index, start, stop in spans if index not in claimed
        }
        claimed.update(actions)
        pictures = tuple(picture for index in path for picture in turns[index].pictures)
        yield (
            Row(_joined(parts, np.int64), np.concatenate([*actions.values()]), pictures),
            [*actions],
        )


def _path_to(leaf: int, turns: list[Turn]) -> list[int]:
    path = [leaf]
    while (parent := turns[path[-1]].parent) is not None:
        path.append(parent)
    return path[::-1]
