"""From rows to a prefix forest, in which a token that several rows share is computed once.

In depth-first order, a row shares its longest prefix with the row before it. So the forest is
each row's remainder, laid end to end.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from agentic_rl.core.batch import Row
from agentic_rl.core.prefix import Indices, Prefix
from agentic_rl.core.segments import Segments

# A shorter prefix saves less than it costs to attend outside a plain causal mask.
MIN_SHARED_TOKENS = 16


class ForestRoutes(NamedTuple):
    """`TokenRoutes` for a model."""

    experts: Tensor
    is_known: Tensor

    def of_tokens(self, tokens: slice) -> "ForestRoutes":
        return ForestRoutes(*(part[tokens].contiguous() for part in self))

    def to(self, device: torch.device) -> "ForestRoutes":
        return ForestRoutes(*(part.to(device) for part in self))


@dataclass(frozen=True)
class Forest:
    tokens: Tensor
    positions: Tensor  # each token's position in its own rows
    segments: Segments
    predictors: Tensor  # for each action token, row after row: the token that predicts it
    targets: Tensor  # and its id
    routes: ForestRoutes | None = None

    def to(self, device: torch.device) -> "Forest":
        parts = vars(self).items()
        return Forest(**{name: part.to(device) for name, part in parts if part is not None})


def shared_length(before: Prefix, inputs: Prefix, min_shared: int | None) -> int:
    """How many tokens a row takes from the row before it. `None` turns sharing off."""
    if min_shared is None:
        return 0
    return length if (length := before.shared_length(inputs)) >= min_shared else 0


def build_forest(rows: Sequence[Row], min_shared: int | None, multiple: int = 1) -> Forest:
    """Returns the rows' forest. They may be in any order, and depth-first makes it smallest.

    A last segment that predicts nothing rounds its length up to a positive `multiple`.
    """
    tokens, starts, predictors, targets, ends = [], [], [], [], []
    # Where the current row's tokens stand in the forest.
    places = np.empty(max((row.path.length for row in rows), default=0), np.int64)
    size, before = 0, None
    for row in rows:
        inputs = row.inputs
        shared = shared_length(before, inputs, min_shared) if before else 0
        if len(own := inputs.ids(shared)):
            places[shared : inputs.length] = np.arange(size, size + len(own))
            tokens.append(own)
            starts.append(shared)
            ends.append((inputs, shared))
        predictors.append(places[row.actions - 1])
        targets.append(row.targets)
        size, before = size + len(own), inputs
    if padding := -size % multiple if size else multiple:
        tokens.append(np.zeros(padding, np.int64))
        starts.append(0)
    lengths, table = list(map(len, tokens)), rows[0].routes if rows else None
    routes = table.read(ends, spare=padding) if table else None
    return Forest(
        tokens=join(tokens),
        positions=join([start + np.arange(n) for start, n in zip(starts, lengths, strict=True)]),
        segments=Segments.of_forest(lengths, starts),
        predictors=join(predictors),
        targets=join(targets),
        routes=ForestRoutes(*map(torch.from_numpy, routes)) if routes else None,
    )


def join(parts: Sequence[Indices]) -> Tensor:
    return torch.from_numpy(np.concatenate([np.empty(0, np.int64), *parts]))
