"""From episodes to rows: one for each branch, with every sampled token trained exactly once."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
import torch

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
    places = torch.tensor(owners, dtype=torch.long).view(-1, 2).repeat_interleave(lengths, dim=0)
    columns = Columns(
        episode=places[:, 0].contiguous(),
        turn=places[:, 1].contiguous(),
        temperature=torch.tensor(temperatures, dtype=torch.float).repeat_interleave(lengths),
        sampler_logprobs=_column(logprobs, np.float32),
        sampler_version=_column(map(Turn.token_versions, trained), np.int64),
        token_rewards=_on_last_tokens([turn.reward for turn in trained], lengths),
    )
    return Batch(rows, columns)


def _column(turns: Iterable[Sequence[float]], dtype: type) -> torch.Tensor:
    return torch.from_numpy(np.fromiter(chain.from_iterable(turns), dtype))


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
        tokens: list[int] = []
        actions: list[int] = []
        trained = []
        for index in (path := _path_to(leaf, turns)):
            turn = turns[index]
            tokens += turn.context_ids + turn.sampled_ids
            if index not in claimed:
                claimed.add(index)
                actions += range(len(tokens) - len(turn.sampled_ids), len(tokens))
                trained.append(index)
        pictures = tuple(picture for index in path for picture in turns[index].pictures)
        yield Row(np.array(tokens, np.int64), np.array(actions, np.int64), pictures), trained


def _path_to(leaf: int, turns: list[Turn]) -> list[int]:
    path = [leaf]
    while (parent := turns[path[-1]].parent) is not None:
        path.append(parent)
    return path[::-1]
