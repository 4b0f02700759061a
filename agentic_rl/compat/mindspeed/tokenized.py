"""MindSpeed-RL's tokenized data sets, which have a `.bin` and an `.idx` file for each column."""

import glob
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from agentic_rl.core.episode import Task
from agentic_rl.errors import UserError

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, documents + 1
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_INT32 = 4
_USER_TURN = re.compile(r"<\|im_start\|>user\n(.*?)<\|im_end\|>", re.DOTALL)


class IndexedSequences:
    """One column's sequences, mapped so that each is read only when it is asked for."""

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


def index_file(prefix: Path, column: str) -> Path:
    return prefix.with_name(f"{prefix.name}_packed_{column}_document.idx")


def column_files(prefix: Path) -> list[Path]:
    """The files of the data set that `prefix` names, or none if it names no such set."""
    return sorted(prefix.parent.glob(f"{glob.escape(prefix.name)}_packed_*_document.*"))


class TokenizedTasks(Sequence[Task]):
    """Text tasks: `question` is the prompt's last user turn, and `ground_truth` the labels."""

    def __init__(self, prefix: Path, tokenizer: Any, max_prompt_tokens: int | None) -> None:
        stems = (file.stem.removeprefix(f"{prefix.name}_packed_") for file in column_files(prefix))
        names = {"input_ids", *(stem.removesuffix("_document") for stem in stems)}
        self._columns = {n: IndexedSequences(index_file(prefix, n)) for n in sorted(names)}
        self._decode = tokenizer.decode
        lengths = self._columns["input_ids"].lengths
        for name, column in self._columns.items():
            column.require_below(len(tokenizer))
            if len(column) != len(lengths):
                raise UserError(
                    f"{index_file(prefix, name)} has {len(column)} rows, and input_ids has "
                    f"{len(lengths)}: they are not from the same data set"
                )
        self._rows = np.flatnonzero(lengths < (max_prompt_tokens or np.inf))
        self._left_out = len(lengths) - len(self._rows)
        if not len(self._rows):
            raise UserError(f"{prefix} holds no tasks; {self._left_out} were too long")

    def doubts(self) -> list[str]:
        """What the user should know before training on these."""
        first = self._decode(self._columns["input_ids"][self._rows[0]])
        doubts = []
        if self._left_out:
            doubts.append(f"{self._left_out} prompt(s) reach rollout.max_prompt_tokens; left out")
        if "labels" not in self._columns:
            doubts.append("there are no labels, so a task has no ground_truth")
        if not _USER_TURN.search(first):
            doubts.append(
                f"the first prompt is not ChatML; is this its tokenizer? It reads {first!r:.120}"
            )
        return doubts

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        columns = ((n, c) for n, c in self._columns.items() if n != "attention_mask")
        texts = {name: self._decode(column[self._rows[index]]) for name, column in columns}
        prompt = texts.pop("input_ids")
        task = {"question": (_USER_TURN.findall(prompt) or [prompt])[-1].strip()}
        if "labels" in texts:
            task["ground_truth"] = texts.pop("labels")
        return task | texts
