"""Tensors that many ranks write and read in pieces, in `torch.distributed.checkpoint`'s format.

A piece's place is given in the whole tensor, so nothing in a folder depends on who wrote it. The
library's writer and reader are driven directly: its `save` plans with collectives, which a
background thread must not mix with the training's.
"""

import math
import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.checkpoint import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.filesystem import _StoragePrefix
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    LoadPlan,
    ReadItem,
    SavePlan,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult

from agentic_rl.errors import UserError
from agentic_rl.runtime.checksums import Checksum, checksum
from agentic_rl.weights.hf_folder import WeightFiles

_METADATA_FILE = ".metadata"
Shape = tuple[int, ...]
# All that the metadata's pickle may name, as a checkpoint can come from anyone.
_METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata", "TensorProperties"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, v in vars(torch).items() if isinstance(v, torch.dtype))),
}


@dataclass(frozen=True)
class Piece:
    """A block of a tensor."""

    name: str
    shape: Shape  # of the whole
    offsets: Shape
    values: Tensor

    @classmethod
    def whole(cls, name: str, tensor: Tensor) -> "Piece":
        return cls(name, tuple(tensor.shape), (0,) * tensor.ndim, tensor)

    @property
    def chunk(self) -> ChunkStorageMetadata:
        return ChunkStorageMetadata(torch.Size(self.offsets), self.values.shape)


@dataclass
class Written:
    """What has been written to a folder."""

    items: list[WriteItem] = field(default_factory=list)
    results: list[WriteResult] = field(default_factory=list)
    files: dict[str, Checksum] = field(default_factory=dict)

    def add(self, other: "Written") -> None:
        self.items += other.items
        self.results += other.results
        self.files |= other.files


def write_pieces(pieces: Sequence[Piece], folder: Path, prefix: str) -> Written:
    """Writes pieces that are on the host to one new file, and flushes it."""
    by_index = {MetadataIndex(piece.name, piece.offsets): piece for piece in pieces}
    items = [
        WriteItem(
            index,
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(
                piece.chunk, TensorProperties(piece.values.dtype), torch.Size(piece.shape)
            ),
        )
        for index, piece in by_index.items()
    ]
    folder.mkdir(parents=True, exist_ok=True)
    # Copying ahead would use a stream of the device. `checksum` flushes the file.
    writer = FileSystemWriter(folder, sync_files=False, per_thread_copy_ahead=0)
    plan = SavePlan(items, _StoragePrefix(prefix))
    results = writer.write_data(plan, cast(Any, _Planner(by_index))).wait()
    files = {result.storage_data.relative_path for result in results}
    return Written(items, results, {name: checksum(folder / name) for name in files})


def write_metadata(folder: Path, written: Written) -> None:
    """Completes a folder, given all that the ranks have written to it."""
    tensors: dict[str, TensorStorageMetadata] = {}
    for item in written.items:
        data = cast(TensorWriteData, item.tensor_data)
        empty = TensorStorageMetadata(data.properties, data.size, [])
        tensors.setdefault(item.index.fqn, empty).chunks.append(data.chunk)
    for name, tensor in tensors.items():
        sizes = {chunk.offsets: math.prod(chunk.sizes) for chunk in tensor.chunks}
        if len(sizes) < len(tensor.chunks) or sum(sizes.values()) != math.prod(tensor.size):
            raise ValueError(f"the ranks' pieces of {name} do not make up the whole, once")
    writer = FileSystemWriter(folder)
    vars(writer)["storage_meta"] = lambda: None  # or it holds a path, and a random id
    writer.finish(Metadata(dict(tensors)), [written.results])


class PieceFiles(WeightFiles):
    """A folder's whole tensors by name, each put together only when asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._metadata = _read_metadata(folder / _METADATA_FILE)
        self._tensors = cast(dict[str, TensorStorageMetadata], self._metadata.state_dict_metadata)
        self._files = dict.fromkeys(self._tensors, folder)

    def __getitem__(self, name: str) -> Tensor:
        whole = torch.empty(self._tensors[name].size, dtype=self._tensors[name].properties.dtype)
        self.fill([Piece.whole(name, whole)])
        return whole

    def shapes(self) -> dict[str, list[int]]:
        return {name: list(tensor.size) for name, tensor in self._tensors.items()}

    def fill(self, pieces: Iterable[Piece]) -> None:
        """Reads only the stored pieces that overlap these."""
        by_index, items = {}, []
        for number, piece in enumerate(pieces):
            by_index[index := MetadataIndex(str(number))] = piece
            stored = self._tensors[piece.name]
            overlaps = create_read_items_for_chunk_list(piece.name, stored, [piece.chunk])
            items += [replace(item, dest_index=index) for item in overlaps]
        reader = FileSystemReader(self.folder)
        reader.set_up_storage_reader(self._metadata, is_coordinator=False)
        try:
            reader.read_data(LoadPlan(items), cast(Any, _Planner(by_index))).wait()
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise UserError(f"{self.folder} cannot be read as weights: {error}") from error


def has_pieces(folder: Path) -> bool:
    return (folder / _METADATA_FILE).exists()


def open_tensors(folder: Path) -> WeightFiles:
    """Opens a folder of pieces, or one of safetensors as in checkpoints of formats 1 and 2."""
    return PieceFiles(folder) if has_pieces(folder) else WeightFiles(folder)


@torch.no_grad()
def read_pieces(files: WeightFiles, pieces: Iterable[Piece]) -> None:
    """Overwrites the pieces' values with those in the files."""
    if isinstance(files, PieceFiles):
        return files.fill(pieces)
    for piece in pieces:
        piece.values.copy_(_block(files[piece.name], piece.offsets, piece.values.shape))
    return None


def _block(tensor: Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
    return tensor[tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))]


@dataclass(frozen=True)
class _Planner:
    """What the library's writer and reader ask of a planner, once the plan is made."""

    pieces: Mapping[MetadataIndex, Piece]

    def resolve_data(self, item: WriteItem) -> Tensor:
        return self.pieces[item.index].values

    def resolve_tensor(self, item: ReadItem) -> Tensor:
        return _block(self.pieces[item.dest_index].values, item.dest_offsets, item.lengths)

    def commit_tensor(self, item: ReadItem, tensor: Tensor) -> None:
        """It was read in place."""


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which no checkpoint needs")
        return super().find_class(module, name)


def _read_metadata(file: Path) -> Metadata:
    try:
        with file.open("rb") as stream:
            metadata: Metadata = _MetadataUnpickler(stream).load()
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"{file} cannot be read: {error}") from error
    return metadata
