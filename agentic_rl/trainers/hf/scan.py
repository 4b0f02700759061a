"""The order in which a recurrent layer goes through a prefix forest.

Segments are cut into stretches wherever another branches off. A stretch can start once its parent
has ended, and a call advances all that can, side by side. So the calls grow with the forest's depth
and tokens, and hardly with its segments.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from agentic_rl.core.prefix import Indices
from agentic_rl.core.segments import Segments
from agentic_rl.models.delta_net import CALL_TOKENS, CHUNK

NO_TOKEN = -1  # what comes before a row's first token
_LONGEST = 2048  # the backward pass of transformers' plain kernel takes time quadratic in this


class Call(NamedTuple):
    """Rows of `width` tokens, each after the tokens that its convolution looks back on.

    A recurrent state goes by the place of the last token that it has read.
    """

    width: int
    reads: list[int]  # the states that its rows start from, each once
    writes: list[int]  # the states at the ends of rows that a later call continues
    inputs: Tensor  # where its inputs stand in the flattened [rows, window + width]
    outputs: Tensor  # and its outputs in the flattened [rows, width]
    initial: Tensor  # for each row, which of `reads`
    final: Tensor  # for each of `writes`, which row


class Scan:
    """The calls for a forest, whose convolution looks back on `window` tokens."""

    def __init__(self, segments: Segments, window: int, device: torch.device) -> None:
        before = _tokens_before(segments)
        calls, inputs, outputs = [], [], []
        for rows, continued in _side_by_side(before):
            places = _places(rows, before, window)
            own, width = places[:, window:], places.shape[1] - window
            inputs.append(places[places != NO_TOKEN])
            outputs.append(own[own != NO_TOKEN])
            reads, initial = np.unique(before[own[:, 0]], return_inverse=True)
            filled = (np.flatnonzero(part != NO_TOKEN) for part in (places, own))
            indices = [*filled, initial, np.array(continued, np.int64)]
            writes = [rows[row][-1] for row in continued]
            calls.append(Call(width, reads.tolist(), writes, *_on_device(indices, device)))
        self.calls = calls
        # The places of all the calls' inputs, and where each token is among all their outputs.
        self.inputs, self.outputs = _on_device(
            [np.concatenate(inputs), np.concatenate(outputs).argsort()], device
        )


def _tokens_before(segments: Segments) -> Indices:
    """For each token, the place of the one before it in its rows."""
    before, first = np.arange(sum(segments.lengths)) - 1, 0
    path = np.full(len(before) + 1, NO_TOKEN)  # by position, counted from 1
    for start, length in zip(segments.starts, segments.lengths, strict=True):
        before[first] = path[start]
        path[start + 1 : start + 1 + length] = np.arange(first, first + length)
        first += length
    return before


def _side_by_side(before: Indices) -> Iterator[tuple[list[range], list[int]]]:
    """Yields each call's rows, and the numbers of those that a later call continues."""
    jumps = np.flatnonzero(before != np.arange(len(before)) - 1)
    cuts = np.unique([0, *jumps, *before[jumps] + 1, len(before)]).tolist()
    after: dict[int, list[range]] = defaultdict(list)
    for first, stop in pairwise(cuts):
        after[int(before[first])].append(range(first, stop))
    ready, most = after[NO_TOKEN], CALL_TOKENS // CHUNK
    while ready:
        taken, following = ready[:most], []
        # At the median, no more than half is padding, and half of the stretches end.
        median = sorted(map(len, taken))[len(taken) // 2]
        width = min(median + -median % CHUNK, most // len(taken) * CHUNK, _LONGEST)
        for stretch in taken:
            following.append([stretch[width:]] if len(stretch) > width else after[stretch[-1]])
        yield [stretch[:width] for stretch in taken], [n for n, f in enumerate(following) if f]
        ready = [stretch for stretches in following for stretch in stretches] + ready[most:]


def _places(rows: list[range], before: Indices, window: int) -> Indices:
    """[rows, window + width]. A window may reach through several short ancestors."""
    places = np.full((len(rows), window + max(map(len, rows))), NO_TOKEN)
    for own, row in zip(places, rows, strict=True):
        own[window : window + len(row)] = np.arange(row.start, row.stop)
    for column in reversed(range(window)):
        later = places[:, column + 1]
        places[:, column] = np.where(later == NO_TOKEN, NO_TOKEN, before[later])
    return places


def _on_device(parts: list[Indices], device: torch.device) -> tuple[Tensor, ...]:
    """Moves the indices to the device in one copy."""
    return torch.from_numpy(np.concatenate(parts)).to(device).split(list(map(len, parts)))
