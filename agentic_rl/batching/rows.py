"""Episodes as rows, which are paths in one tree of their prefixes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from agentic_rl.batching.in_runs import InRuns
from agentic_rl.core.batch import Batch, Columns, ConstrainedReply, Row
from agentic_rl.core.episode import Episode, Turn
from agentic_rl.core.packed_list import PackedList
from agentic_rl.core.prefix import Branch, Indices, Prefix, PrefixTree
from agentic_rl.core.routes import Routes, RouteTable, TokenRoutes
from agentic_rl.core.sampling import Image
from agentic_rl.core.spans import Ids, Span, parts_of
from agentic_rl.core.splicing import self_contained
from agentic_rl.runtime.gc_freeze import gc_paused


def depth_first_order(prefixes: Sequence[Prefix]) -> list[int]:
    """An order in which no earlier prefix shares more with each than the one just before it."""
    # On each branch: the prefixes that end there and the branches that leave it, with positions.
    below: dict[Branch | None, list[tuple[int, int | Branch]]] = {None: []}
    for number, prefix in enumerate(prefixes):
        branch: Branch | None = prefix.branch
        entry: tuple[int, int | Branch] = prefix.length, number
        while branch and branch not in below:
            below[branch] = [entry]
            entry, branch = (branch.start, branch), branch.parent
        below[branch].append(entry)
    order, stack = [], [item for _, item in below[None]]
    while stack:
        if isinstance(item := stack.pop(), int):
            order.append(item)
        else:
            stack += [inner for _, inner in sorted(below[item], key=lambda e: e[0])[::-1]]
    return order


@dataclass(frozen=True)
class PackedRows:
    """Rows as a few flat arrays. Each holds only what it does not share with the row before."""

    ids: NDArray[np.int32]
    actions: Indices
    shared: Indices  # this and the rest have a value for each row
    lengths: Indices
    action_counts: Indices
    images: list[tuple[Image, ...]]
    constrained: list[tuple[ConstrainedReply, ...]]

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "PackedRows":
        paths, nothing = [row.path for row in rows], np.empty(0, np.int64)
        shared = [0, *(a.shared_length(b) for a, b in pairwise(paths))][: len(rows)]
        return cls(
            np.concatenate([nothing, *map(Prefix.ids, paths, shared)]).astype(np.int32),
            np.concatenate([nothing, *(row.actions for row in rows)]),
            np.array(shared, np.int64),
            np.array([path.length for path in paths], np.int64),
            np.array([len(row.actions) for row in rows], np.int64),
            [row.images for row in rows],
            [row.constrained for row in rows],
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"actions": InRuns(self.actions, stride=1)}

    def unpacked(self, routes: TokenRoutes | None = None) -> list[Row]:
        """`routes` has a place for each of `ids`."""
        tree, table = PrefixTree(), RouteTable() if routes else None
        rows, path = [], tree.empty
        own = np.split(self.ids, stops := (self.lengths - self.shared).cumsum())
        actions = np.split(self.actions, self.action_counts.cumsum())
        for number, shared in enumerate(self.shared.tolist()):
            path = tree.extend(path.cut(shared), own[number])
            if routes and table:
                places = slice(stops[number] - len(own[number]), stops[number])
                table.add(path, routes.experts[places], routes.is_known[places])
            images, constrained = self.images[number], self.constrained[number]
            rows.append(Row(path, actions[number], images, constrained, table))
        return rows


@gc_paused()
def to_batch(episodes: Sequence[Episode]) -> Batch:
    """Returns a row for each branch that is trained, and columns for the rows' action tokens."""
    tree = PrefixTree()
    rows: list[Row] = []
    owners: list[tuple[int, int]] = []
    trained: list[Turn] = []
    for number, episode in enumerate(episodes):
        for row, to_train in _rows(self_contained(episode.turns), tree):
            rows.append(row)
            trained += [episode.turns[index] for index in to_train]
            owners += [(number, index) for index in to_train]
    if routes := [turn.routes for episode in episodes for turn in episode.turns if turn.routes]:
        table = _route_table(routes, tree)
        rows = [replace(row, routes=table) for row in rows]
    return Batch(rows, _columns(trained, owners))


def _route_table(routes: list[Routes], tree: PrefixTree) -> RouteTable:
    """A token that has several routes takes the first that the latest weights gave it.

    So the tokens that those weights sampled see the prefix that the sampler saw, and the choice
    does not depend on how the batch is split.
    """
    paths: dict[Routes, Prefix] = {}
    for last in routes:
        waiting: list[Routes] = []
        piece: Routes | None = last
        while piece and piece not in paths:
            waiting.append(piece)
            piece = piece.earlier
        for piece in reversed(waiting):
            before = paths[piece.earlier].cut(piece.start) if piece.earlier else tree.empty
            assert before.length == piece.start
            paths[piece] = tree.extend(before, piece.ids)
    table = RouteTable()
    for piece in sorted(paths, key=lambda each: -each.version):
        table.add(paths[piece], piece.experts, None)
    return table


def _rows(turns: list[Turn], tree: PrefixTree) -> Iterator[tuple[Row, list[int]]]:
    """Yields each leaf's row, and the turns that lead to it and that no earlier row trains."""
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
        constrained = tuple(_constrained([turns[index] for index in to_train]))
        yield Row(ends[leaf], np.concatenate(spans), images[leaf], constrained), to_train


def _constrained(trained: list[Turn]) -> Iterator[ConstrainedReply]:
    stop = 0
    for turn in trained:
        start, stop = stop, stop + len(turn.sampled_ids)
        if turn.settings.constraint:
            yield ConstrainedReply(start, stop, turn.settings.constraint)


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
    rest: list[Ids] = []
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
    episode_of, turn_of = np.reshape(owners, (-1, 2)).T
    return Columns(
        episode=_on_tokens(episode_of, np.int64, lengths),
        turn=_on_tokens(turn_of, np.int64, lengths),
        temperature=_on_tokens(temperatures, np.float32, lengths),
        sampler_logprobs=torch.from_numpy(_joined(logprobs, np.float32)),
        sampler_version=_versions(trained, lengths),
        token_rewards=_on_last_tokens([turn.reward for turn in trained], lengths),
    )


def _joined(parts: Sequence[Sequence[Any]], dtype: type) -> NDArray[Any]:
    """Concatenates the parts, faster than by making an array of each."""
    packed = [part.numbers for part in parts if isinstance(part, PackedList)]
    if packed and len(packed) == len(parts):
        return np.concatenate(packed, dtype=dtype)
    return np.fromiter(chain.from_iterable(parts), dtype, sum(map(len, parts)))


def _on_tokens(of_turns: Any, dtype: type, lengths: torch.Tensor) -> torch.Tensor:
    """Torch's `repeat_interleave` takes several times as long."""
    return torch.from_numpy(np.array(of_turns, dtype).repeat(lengths.numpy()))


def _versions(turns: list[Turn], lengths: torch.Tensor) -> torch.Tensor:
    firsts = [-1 if turn.version is None else turn.version for turn in turns]
    column = _on_tokens(firsts, np.int64, lengths)
    for turn, stop in zip(turns, lengths.cumsum(0).tolist(), strict=True):
        for first, version in turn.version_changes:
            column[stop - len(turn.sampled_ids) + first : stop] = version
    return column


def _on_last_tokens(values: list[float], lengths: torch.Tensor) -> torch.Tensor:
    column = torch.zeros(int(lengths.sum()))
    return column.index_add_(0, lengths.cumsum(0) - 1, torch.tensor(values, dtype=torch.float))
