"""Token ids that are stored as spans of earlier turns' ids, and read like a list."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, overload

from agentic_rl.core.packed_list import PackedList


class Span(NamedTuple):
    """A slice of an earlier turn's sequence, which is its whole prompt and then its reply."""

    turn: int
    start: int
    stop: int


Ids = list[int] | PackedList[int]  # packed once the episode has left its worker
Part = Ids | Span


def length_of(part: Part) -> int:
    return part.stop - part.start if isinstance(part, Span) else len(part)


class Sequences:
    """The sequence of each turn of one episode, as parts. An id that spans repeat is held once."""

    def __init__(self) -> None:
        self.parts: list[tuple[Part, ...]] = []
        self._lengths: list[int] = []

    def add(self, parent: int | None, context: Sequence[Part], sampled: Ids) -> None:
        parts = (*([] if parent is None else [self.whole(parent)]), *context, sampled)
        self._lengths.append(sum(map(length_of, parts)))
        self.parts.append(parts)

    def whole(self, turn: int) -> Span:
        return Span(turn, 0, self._lengths[turn])

    def read(self, *parts: Part) -> list[int]:
        """The ids of these parts, joined. It does not recurse, as spans nest once for each turn."""
        ids: list[int] = []
        waiting = list(reversed(parts))
        while waiting:
            if isinstance(part := waiting.pop(), Span):
                waiting += reversed(sliced(self.parts[part.turn], part.start, part.stop))
            else:
                ids.extend(part)
        return ids


def sliced(parts: Sequence[Part], start: int, stop: int) -> list[Part]:
    """The parts that hold the ids from `start` up to `stop`."""
    kept: list[Part] = []
    for part in parts:
        length = length_of(part)
        if start <= 0 and length <= stop:
            kept.append(part)
        elif (low := max(start, 0)) < (high := min(stop, length)):
            if isinstance(part, Span):
                kept.append(Span(part.turn, part.start + low, part.start + high))
            else:
                kept.append(part[low:high])
        start, stop = start - length, stop - length
    return kept


class SplicedIds(Sequence[int]):
    """A context that repeats earlier turns' ids. Each read spells it out, and keeps nothing."""

    def __init__(self, parts: Sequence[Part], sequences: Sequences) -> None:
        self.parts, self.sequences = tuple(parts), sequences

    def __len__(self) -> int:
        return sum(map(length_of, self.parts))

    def __iter__(self) -> Iterator[int]:
        return iter(self.sequences.read(*self.parts))

    @overload
    def __getitem__(self, index: int) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> list[int]: ...

    def __getitem__(self, index: int | slice) -> int | list[int]:
        if isinstance(index, slice):
            return list(self)[index]
        at = range(len(self))[index]
        return self.sequences.read(*sliced(self.parts, at, at + 1))[0]

    def __add__(self, other: Sequence[int]) -> list[int]:
        return [*self, *other]

    def __radd__(self, other: Sequence[int]) -> list[int]:
        return [*other, *self]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | PackedList | SplicedIds) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"SplicedIds({list(self.parts)})"


def parts_of(ids: Ids | SplicedIds) -> tuple[Part, ...]:
    return ids.parts if isinstance(ids, SplicedIds) else (ids,)
