"""From rows to a prefix forest, in which a token that several rows share is computed once.

In dictionary order, a row shares its longest prefix with the row before it. So the forest is
each row's remainder, laid end to end.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from agentic_rl.core.batch import Indices, Row
from agentic_rl.core.segments import Segments

# A shorter prefix saves less than it costs to attend outside a plain causal mask.
MIN_SHARED_TOKENS = 16


@dataclass(frozen=True)
class Forest:
    tokens: Tensor
    positions: Tensor  # each token's position in its own rows
    segments: Segments
    predictors: Tensor  # for each action token, row after row: the token that predicts it
    targets: Tensor  # and its id

    def padded(self, multiple: int) -> "Forest":
        """With one more segment, which predicts nothing, to round its length up."""
        length = len(self.tokens)
        if not (extra := -length % multiple):
            return self
        old, steps = self.segments, torch.arange(extra)
        segments = Segments(
            [*old.query_lengths, extra],
            [*old.key_lengths, extra],
            torch.cat([old.key_index, length + steps]),
        )
        tokens = torch.cat([self.tokens, torch.zeros_like(steps)])
        positions = torch.cat([self.positions, steps])
        return replace(self, tokens=tokens, positions=positions, segments=segments)

    def to(self, device: torch.device) -> "Forest":
        return Forest(
            self.tokens.to(device),
            self.positions.to(device),
            replace(self.segments, key_index=self.segments.key_index.to(device)),
            self.predictors.to(device),
            self.targets.to(device),
        )


def row_inputs(row: Row) -> Indices:
    """The tokens that a model must read: all before the last action, which is only a target."""
    return row.tokens[: row.actions[-1]]


def dictionary_order(rows: Sequence[Row]) -> list[int]:
    # Big-endian bytes compare as the numbers do.
    return sorted(range(len(rows)), key=lambda i: row_inputs(rows[i]).astype(">u4").tobytes())


def shared_lengths(rows: Sequence[Row], min_shared: int | None) -> list[int]:
    """How many tokens each row takes from the row before it. `None` turns sharing off."""
    if min_shared is None:
        return [0] * len(rows)
    inputs = [np.empty(0, np.int64), *map(row_inputs, rows)]
    lengths = map(_common_length, inputs, inputs[1:])
    return [length if length >= min_shared else 0 for length in lengths]


def _common_length(first: Indices, second: Indices) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def build_forest(rows: Sequence[Row], min_shared: int | None) -> Forest:
    """Correct for rows in any order, and smallest for rows in dictionary order."""
    tokens, positions, keys, predictors = [], [], [], []
    path = np.empty(0, np.int64)  # where the current row's tokens stand in the forest
    size = 0
    for row, shared in zip(rows, shared_lengths(rows, min_shared), strict=True):
        own = row_inputs(row)[shared:]
        path = np.concatenate([path[:shared], np.arange(size, size + len(own))])
        size += len(own)
        predictors.append(path[row.actions - 1])
        if len(own):
            tokens.append(own)
            positions.append(np.arange(shared, len(path)))
            keys.append(path)
    return Forest(
        tokens=join(tokens),
        positions=join(positions),
        segments=Segments(list(map(len, tokens)), list(map(len, keys)), join(keys)),
        predictors=join(predictors),
        targets=join([row.tokens[row.actions] for row in rows]),
    )


def join(parts: Sequence[Indices]) -> Tensor:
    return torch.from_numpy(np.concatenate(parts))
