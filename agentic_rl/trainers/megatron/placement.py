"""Where the values of a rank's shard lie in Hugging Face's tensors.

It is found by sending numbered rows through the layout's own mapping, so it knows no family.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from agentic_rl.models.mcore_layout import McoreLayout
from agentic_rl.weights.pieces import Piece, Shape


class _Rows(NamedTuple):
    """Rows that follow each other both in a shard and in a Hugging Face tensor."""

    first: int  # in the shard
    length: int
    name: str
    offsets: Shape


@dataclass(frozen=True)
class Placement:
    shard_shape: Shape
    shapes: dict[str, Shape]  # of the whole tensors
    rows: list[_Rows]

    @classmethod
    def to_write(cls, layout: McoreLayout, name: str, shape: Shape, rank: int) -> "Placement":
        """Places the rows that `to_hf` takes from this tensor-parallel rank.

        Those have no padding and no copies.
        """
        tables, rows = _tables(layout, name, shape), []
        for hf_name, table in tables.items():
            for block in np.ndindex(table.shape[1:]):
                own = table[(slice(None), *block)] - rank * shape[0]
                for start, length in _runs(own, (own >= 0) & (own < shape[0])):
                    offsets = _offsets((start, *block), shape)
                    rows.append(_Rows(int(own[start]), length, hf_name, offsets))
        return cls(shape, _whole_shapes(tables, shape), rows)

    @classmethod
    def to_read(cls, layout: McoreLayout, name: str, shape: Shape, rank: int) -> "Placement":
        """Places every row of this tensor-parallel rank's shard."""
        tables, rows = _tables(layout, name, shape), []
        # Numbered down each column, with a gap after it, so that no run leaves its column.
        step = 1 + max(len(table) for table in tables.values())
        columns = [
            (n, block) for n, table in tables.items() for block in np.ndindex(table.shape[1:])
        ]
        numbered = {hf_name: np.empty_like(table) for hf_name, table in tables.items()}
        for column, (hf_name, block) in enumerate(columns):
            numbered[hf_name][(slice(None), *block)] = column * step + np.arange(
                len(tables[hf_name])
            )
        shard = layout.shard(name, {n: torch.from_numpy(t) for n, t in numbered.items()}, rank)
        numbers = shard.numpy().reshape(shape[0])
        for start, length in _runs(numbers, numbers >= 0):
            column, row = divmod(int(numbers[start]), step)
            hf_name, block = columns[column]
            rows.append(_Rows(start, length, hf_name, _offsets((row, *block), shape)))
        return cls(shape, _whole_shapes(tables, shape), rows)

    def pieces(self, values: Tensor, start: int = 0) -> Iterator[Piece]:
        """Views of `values`, which are those of the flattened shard from `start` on."""
        width, stop = math.prod(self.shard_shape[1:]), start + len(values)
        for rows in self.rows:
            first = rows.first * width
            low, high = max(start, first), min(stop, first + rows.length * width)
            for offsets, sizes in _blocks(self.shard_shape[1:], low - first, high - first):
                own = values[low - start :][: math.prod(sizes)].view(sizes)
                place = tuple(a + b for a, b in zip(rows.offsets, offsets, strict=True))
                yield Piece(rows.name, self.shapes[rows.name], place, own)
                low += own.numel()


@dataclass(frozen=True)
class Packed:
    """The placement of a shard that is a stretch of whole tensors, flattened and end to end."""

    shapes: dict[str, Shape]
    first: int  # the place of the shard's first value among all of theirs

    def pieces(self, values: Tensor, start: int = 0) -> Iterator[Piece]:
        start += self.first
        for name, shape in self.shapes.items():
            rows = _Rows(0, shape[0], name, (0,) * len(shape))
            yield from Placement(shape, self.shapes, [rows]).pieces(values, start)
            start -= math.prod(shape)


def _tables(layout: McoreLayout, name: str, shape: Shape) -> dict[str, np.ndarray]:
    """The Hugging Face tensors, if a shard's row were one number, counted through all the ranks."""
    ranks = 1 if layout.dimension(name) is None else layout.tensor_parallel
    shards = torch.arange(ranks * shape[0]).view(ranks, shape[0], *[1] * (len(shape) - 1))
    tables = {n: table.numpy() for n, table in layout.to_hf(name, list(shards))}
    if any(t.ndim != len(shape) or math.prod(t.shape[1:]) > ranks for t in tables.values()):
        raise NotImplementedError(f"{name} cannot be saved, as its mapping does not keep its rows")
    return tables


def _whole_shapes(tables: dict[str, np.ndarray], shape: Shape) -> dict[str, Shape]:
    return {name: _offsets(table.shape, shape) for name, table in tables.items()}


def _offsets(place: Shape, shape: Shape) -> Shape:
    """From a place in a table to that in the tensor."""
    return (place[0], *(at * size for at, size in zip(place[1:], shape[1:], strict=True)))


def _runs(numbers: np.ndarray, is_wanted: np.ndarray) -> Iterator[tuple[int, int]]:
    """The start and the length of each run of wanted numbers that count up by one."""
    ends = (np.diff(numbers) != 1) | (is_wanted[1:] != is_wanted[:-1])
    for start, stop in pairwise([0, *(np.flatnonzero(ends) + 1).tolist(), len(numbers)]):
        if is_wanted[start]:
            yield start, stop - start


def _blocks(row_shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """Offsets and sizes of the blocks that make up a stretch of a flattened tensor, in order."""
    width = math.prod(row_shape)
    while start < stop:
        row, inside = divmod(start, width)
        if not inside and (count := (stop - start) // width):
            yield (row, *[0] * len(row_shape)), (count, *row_shape)
            start += count * width
        else:
            end = min(width, stop - row * width)
            for offsets, sizes in _blocks(row_shape[1:], inside, end):
                yield (row, *offsets), (1, *sizes)
            start = row * width + end
