"""Megatron's indexed data set: sequences end to end in a `.bin`, and their places in an `.idx`."""

import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from agentic_rl.core.errors import UserError

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, documents + 1
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_INT32 = 4


class IndexedSequences:
    """Mapped, so a sequence is read only when it is asked for."""

    def __init__(self, index_file: Path) -> None:
        data_file = self._data_file = index_file.with_suffix(".bin")
        try:
            self._read_index(index_file)
            size = data_file.stat().st_size
        except OSError as error:
            raise UserError(f"{error.filename} cannot be read: {error.strerror}") from error
        if size != (expected := int(self.lengths.sum()) * self._dtype.itemsize):
            raise UserError(f"{data_file} has {size} bytes, and its index describes {expected}")
        self._values = np.memmap(data_file, self._dtype, "r") if size else np.empty(0, self._dtype)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> list[int]:
        start = self._starts[index]
        return self._values[start : start + self.lengths[index]].tolist()

    def require_below(self, limit: int) -> None:
        if len(self._values) and not 0 <= self._values.min() <= self._values.max() < limit:
            raise UserError(
                f"{self._data_file} has ids from {self._values.min()} to {self._values.max()}, and "
                f"the tokenizer has {limit}: it was made with another tokenizer or handler"
            )

    def _read_index(self, file: Path) -> None:
        data = file.read_bytes()
        if len(data) < _HEADER.size or not data.startswith(_MAGIC):
            raise UserError(f"{file} is not a Megatron index")
        _, version, code, count, documents = _HEADER.unpack_from(data)
        if version != 1 or code not in _TYPES:
            raise UserError(f"{file} has version {version} and type {code}, which cannot be read")
        if len(data) < _HEADER.size + 12 * count + 8 * documents:
            raise UserError(f"{file} is cut short")
        self._dtype = np.dtype(_TYPES[code])
        self.lengths = np.frombuffer(data, "<i4", count, _HEADER.size).astype(np.int64)
        offsets = np.frombuffer(data, "<i8", count, _HEADER.size + 4 * count)
        self._starts = offsets // self._dtype.itemsize


def index_and_data(sequences: Sequence[Sequence[int]]) -> tuple[bytes, bytes]:
    """The two files' contents, with each sequence a document of its own."""
    lengths = np.array(list(map(len, sequences)), "<i8")
    offsets = (lengths.cumsum() - lengths) * np.dtype(_TYPES[_INT32]).itemsize
    documents = np.arange(len(lengths) + 1, dtype="<i8")
    header = _HEADER.pack(_MAGIC, 1, _INT32, len(lengths), len(documents))
    index = header + lengths.astype("<i4").tobytes() + offsets.tobytes() + documents.tobytes()
    return index, b"".join(np.array(ids, _TYPES[_INT32]).tobytes() for ids in sequences)
