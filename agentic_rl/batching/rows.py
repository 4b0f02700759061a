"""From episodes to rows: one for each branch, with each token that is to be trained in just one."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from agentic_rl.batching.tree import PrefixTree
from agentic_rl.core.batch import Batch, Columns, Row
from agentic_rl.core.episode import Episode, Turn
from agentic_rl.core.image import Image
from agentic_rl.core.prefix import Prefix
from agentic_rl.core.spans import Span, parts_of
from agentic_rl.core.splicing import self_contained


def to_batch(episodes: Sequence[Episode]) -> Batch:
    tree = PrefixTree()
    rows: list[Row] = []
    owners: list[tuple[int, int]] = []
    trained: list[Turn] = []
    for number, episode in enumerate(episodes):
        for row, to_train in _rows(self_contained(episode.turns), tree):
            rows.append(row)
            trained += [episode.turns[index] for index in to_train]
            owners += [(number, index) for index in to_train]
    return Batch(rows, _columns(trained, owners))


def _rows(turns: list[Turn], tree: PrefixTree) -> Iterator[tuple[Row, list[int]]]:
    """For each leaf: its row, and the turns that lead to it and that no earlier row trains."""
    ends: list[Prefix] = []
    images: list[tuple[Image, ...]] = []
    for turn in turns:
        ends.append(_sequence(turn, ends, tree))
        images.append((() if turn.parent is None else images[turn.parent]) + turn.images)
    seen: set[int] = set()
    for leaf in _leaves(turns):
        seen.update(path := _path_to(leaf, turns, seen))
        to_train = [index for index in path if turns[index].train]
        spans = [ends[i].length + np.arange(-len(turns[i].sampled_ids), 0) for i in to_train]
        yield Row(ends[leaf], np.concatenate(spans), images[leaf]), to_train


def _leaves(turns: list[Turn]) -> list[int]:
    """The turns to train that no other such turn continues. What follows them needs no row."""
    continued: set[int | None] = set()
    for index, turn in reversed(list(enumerate(turns))):
        if turn.train or index in continued:
            continued.add(turn.parent)
    return [index for index, turn in enumerate(turns) if turn.train and index not in continued]


def _sequence(turn: Turn, earlier: list[Prefix], tree: PrefixTree) -> Prefix:
    """The turn's prompt and reply. A span that continues a shared prefix is not spelled out."""
    prefix = tree.empty if turn.parent is None else earlier[turn.parent]
    rest: list[list[int]] = []
    for part in parts_of(turn.context_ids):
        if not isinstance(part, Span):
            rest.append(part)
            continue
        prefix, rest = tree.extend(prefix, _joined(rest, np.int32)), []
        source = earlier[part.turn].cut(part.stop)
        shared = source.shared_length(prefix) if prefix.length else 0
        is_shared = part.start == prefix.length == shared
        prefix = source if is_shared else tree.extend(prefix, source.ids(part.start))
    return tree.extend(prefix, _joined([*rest, turn.sampled_ids], np.int32))


def _path_to(leaf: int, turns: list[Turn], seen: set[int]) -> list[int]:
    path = [leaf]
    while (parent := turns[path[-1]].parent) is not None and parent not in seen:
        path.append(parent)
    return path[::-1]


def _columns(trained: list[Turn], owners: list[tuple[int, int]]) -> Columns:
    """`owners` has each turn's episode, and its index there."""
    lengths = torch.tensor([len(turn.sampled_ids) for turn in trained], dtype=torch.long)
    temperatures = [turn.settings.logprob_temperature for turn in trained]
    logprobs = [turn.logprobs or [math.nan] * len(turn.sampled_ids) for turn in trained]
    episode_of, turn_of = torch.tensor(owners, dtype=torch.long).view(-1, 2).T
    return Columns(
        episode=episode_of.repeat_interleave(lengths),
        turn=turn_of.repeat_interleave(lengths),
        temperature=torch.tensor(temperatures, dtype=torch.float).repeat_interleave(lengths),
        sampler_logprobs=torch.from_numpy(_joined(logprobs, np.float32)),
        sampler_version=_versions(trained, lengths),
        token_rewards=_on_last_tokens([turn.reward for turn in trained], lengths),
    )


def _joined(parts: Sequence[Sequence[Any]], dtype: type) -> NDArray[Any]:
    """Concatenates the parts, faster than by making an array of each."""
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
