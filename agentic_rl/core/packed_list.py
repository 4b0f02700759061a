"""Lists of numbers that cost a process nothing for each number."""

from array import array
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeVar, overload

_Number = TypeVar("_Number", bound=float)


class PackedList(Sequence[_Number]):
    """A list of numbers in one block of memory, quick to send, to free and to make an array of."""

    __slots__ = ("numbers",)

    def __init__(self, kind: Literal["i", "d"], numbers: Sequence[_Number] | bytes) -> None:
        """`kind` is "i" for int32 and "d" for float64."""
        self.numbers: Any = array(kind, numbers)

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedList, (self.numbers.typecode, self.numbers.tobytes())

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[_Number]:
        return iter(self.numbers)

    @overload
    def __getitem__(self, index: int) -> _Number: ...

    @overload
    def __getitem__(self, index: slice) -> list[_Number]: ...

    def __getitem__(self, index: int | slice) -> _Number | list[_Number]:
        found: _Number | list[_Number] = self.numbers[index]
        return list(found) if isinstance(found, array) else found

    def __add__(self, other: Sequence[_Number]) -> list[_Number]:
        return [*self, *other]

    def __radd__(self, other: Sequence[_Number]) -> list[_Number]:
        return [*other, *self]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, list | PackedList):
            return list(self) == list(other)
        return NotImplemented

    def __repr__(self) -> str:
        return repr(list(self))
