"""The experts that a sampler gave each token, so that the trainer can use the same ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agentic_rl.core.prefix import Branch, Prefix

Experts = NDArray[Any]  # [tokens, layers that have experts, experts for each token]


def expert_dtype(experts: int) -> type:
    """Returns the smallest type that numbers them. Torch can do little with uint16."""
    return np.uint8 if experts <= 256 else np.int16


@dataclass(frozen=True, eq=False)
class Routes:
    """The routes of a sequence's tokens from position `start` on, under one version's weights.

    They name their own tokens, so they stay true if a turn is edited or an earlier one is removed.
    """

    start: int
    ids: NDArray[np.int32] = field(repr=False)
    experts: Experts = field(repr=False)
    version: int
    earlier: "Routes | None" = field(default=None, repr=False)  # has those before `start`

    @property
    def stop(self) -> int:
        return self.start + len(self.ids)

    def continued_by(self, rest: "Routes") -> "Routes":
        """Joins those of a reply's two parts. Where both have a token, the later part counts."""
        if (kept := rest.start - self.start) <= 0:
            return rest
        assert rest.version == self.version
        assert rest.start <= self.stop
        ids = np.concatenate([self.ids[:kept], rest.ids])
        return replace(self, ids=ids, experts=np.concatenate([self.experts[:kept], rest.experts]))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """As views, the arrays of a whole step would stay pinned in Ray's object store."""
        vars(self).update(state, ids=state["ids"].copy(), experts=state["experts"].copy())


class KnownRoutes(NamedTuple):
    """The caller has the routes of a prompt's first tokens, under the weights of this version."""

    tokens: int = 0
    version: int = 0


class TokenRoutes(NamedTuple):
    """The routes of some tokens, laid end to end."""

    experts: Experts
    is_known: NDArray[np.bool_]  # a token without a route chooses its own

    def __repr__(self) -> str:
        return f"TokenRoutes({self.is_known.sum()} of {self.experts.shape})"


class RouteTable:
    """One route for each token of a prefix tree: the first that it is given. It copies none."""

    def __init__(self) -> None:
        self._pieces: list[tuple[int, Experts]] = []  # each with the position of its first token
        self._owners: dict[Branch, NDArray[np.int32]] = {}  # each token's piece, or -1

    def add(self, path: Prefix, experts: Experts, is_known: NDArray[np.bool_] | None) -> None:
        """Gives routes to the last tokens of the path."""
        start = path.length - len(experts)
        for owners, first in self._stretches(path, start):
            is_free = owners < 0
            if is_known is not None:
                is_free &= is_known[first - start :][: len(owners)]
            owners[is_free] = len(self._pieces)
        self._pieces.append((start, experts))

    def read(
        self,
        ends: Sequence[tuple[Prefix, int]],
        layers: Sequence[int] | None = None,
        spare: int = 0,
    ) -> TokenRoutes:
        """Returns the routes of each path from its position on, and `spare` tokens with none."""
        like = self._pieces[0][1]
        runs = _runs(range(like.shape[1]) if layers is None else layers)
        size = sum(path.length - start for path, start in ends) + spare
        experts = np.zeros((size, runs[-1][0].stop, like.shape[2]), like.dtype)
        is_known, offset = np.zeros(size, bool), 0
        for path, start in ends:
            for first, found in self._known(path, start):
                places = slice(at := offset + first - start, at + len(found))
                is_known[places] = True
                for ours, theirs in runs:
                    experts[places, ours] = found[:, theirs]
            offset += path.length - start
        return TokenRoutes(experts, is_known)

    def _known(self, path: Prefix, start: int) -> Iterator[tuple[int, Experts]]:
        """Yields the routes of each run of tokens that one piece has, with its position."""
        for owners, first in self._stretches(path, start):
            for low, high in pairwise([0, *np.flatnonzero(np.diff(owners)) + 1, len(owners)]):
                if owners[low] >= 0:
                    origin, experts = self._pieces[owners[low]]
                    yield first + low, experts[first + low - origin : first + high - origin]

    def _stretches(self, path: Prefix, start: int) -> Iterator[tuple[NDArray[np.int32], int]]:
        """Yields a view of the owners on each branch from `start` on, with its position."""
        branch, stop = path
        while branch.parent and stop > start:
            if branch not in self._owners:
                self._owners[branch] = np.full(len(branch.ids), -1, np.int32)
            first = max(start, branch.start)
            yield self._owners[branch][first - branch.start : stop - branch.start], first
            branch, stop = branch.parent, branch.start


def _runs(layers: Sequence[int]) -> list[tuple[slice, slice]]:
    """Each run of neighbours, as places in `layers` and as layers. Slices copy far faster."""
    cuts = [0, *np.flatnonzero(np.diff(layers) != 1) + 1, len(layers)]
    return [(slice(a, b), slice(layers[a], layers[a] + b - a)) for a, b in pairwise(cuts)]
