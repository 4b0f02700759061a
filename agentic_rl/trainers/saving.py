"""Saving a trainer: every rank writes its own pieces in a thread, and none waits for another."""

import json
import pickle
import threading
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed as dist

from agentic_rl.devices.host import free_memory_bytes
from agentic_rl.errors import UserError
from agentic_rl.runtime.checksums import write_checksums
from agentic_rl.runtime.files import remove, replacing
from agentic_rl.weights.pieces import Piece, Written, write_metadata, write_pieces

ADAM_FILE = "adam.json"
REPORTS = ".reports"  # a folder in which each rank says how its writing ended
# Flushing a file shows the watchdog no progress, so it must not take long, with all ranks at it.
_FILE_BYTES, _LEAST_FILE_BYTES, _BYTES_OF_ALL_RANKS = 2**29, 2**26, 2**34
_MOST_RANKS_A_NODE = 16  # all of which copy their state at once
State = Mapping[str, Sequence[Piece]]  # by kind, such as "weights", each of which gets a folder


@dataclass(frozen=True)
class Part:
    """What one rank has written."""

    kinds: dict[str, Written]
    updates: int


class Snapshot:
    """A rank's state, in files. As a copy on the host, it gives memory back as it is written."""

    def __init__(self, state: State, updates: int) -> None:
        self._updates = updates
        self._files = deque((kind, some) for kind, own in state.items() for some in _in_files(own))
        self._uncopied: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._is_copy = False

    @property
    def nbytes(self) -> int:
        return sum(piece.values.nbytes for _, pieces in self._files for piece in pieces)

    def begin_copy(self) -> None:
        """Copies what is on a device. What is on the host must not change before `complete`."""
        self._files = deque((kind, list(map(self._copy, pieces))) for kind, pieces in self._files)
        self._is_copy = True

    def complete(self) -> None:
        while self._uncopied:
            copy, original = self._uncopied.pop()
            copy.copy_(original)

    def write(self, folder: Path, rank: int) -> Part:
        kinds: dict[str, Written] = defaultdict(Written)
        while self._files:
            kind, pieces = self._files.popleft()
            if not self._is_copy:
                pieces = list(map(self._copy, pieces))
                self.complete()
            prefix = f"__{rank}_{len(kinds[kind].files)}_"
            try:
                kinds[kind].add(write_pieces(pieces, folder / kind, prefix))
            except (OSError, RuntimeError) as error:
                self._files.clear()
                raise OSError(f"{_first_cause(error)}, on trainer rank {rank}") from error
        return Part(dict(kinds), self._updates)

    def _copy(self, piece: Piece) -> Piece:
        original = piece.values.detach()
        copy = torch.empty(original.shape, dtype=original.dtype)
        if original.device.type == "cpu":
            self._uncopied.append((copy, original))
        else:
            copy.copy_(original)
        return replace(piece, values=copy)


class SavesInPieces(ABC):
    """A trainer that saves in the background. It calls `_wait_for_copy` before any change."""

    _copied: threading.Event | None = None

    @abstractmethod
    def snapshot(self) -> Snapshot:
        """The pieces that this rank is to write. Together the ranks have each value once."""

    def begin_save(self, folder: Path) -> "Future[Part]":
        """Returns at once, unless the host has no room for a copy of the state.

        The ranks' parts then go to `finish_save`, in any one process.
        """
        self._wait_for_copy()
        snapshot, rank = self.snapshot(), dist.get_rank()
        copied = self._copied = threading.Event()
        part: Future[Part] = Future()

        def work() -> None:
            try:
                snapshot.complete()
                copied.set()
                _report(folder, rank, written := snapshot.write(folder, rank))
                part.set_result(written)
            except Exception as error:
                copied.set()
                _report(folder, rank, OSError(str(error)))
                part.set_exception(error)

        if snapshot.nbytes * min(dist.get_world_size(), _MOST_RANKS_A_NODE) < free_memory_bytes():
            snapshot.begin_copy()
            threading.Thread(target=work, name="checkpoint writer", daemon=True).start()
        else:
            work()
        return part

    def _wait_for_copy(self) -> None:
        if self._copied:
            self._copied.wait()


def finish_save(folder: Path, parts: Sequence[Part]) -> None:
    """Lists the pieces that the ranks have written, and their files' checksums."""
    remove(folder / REPORTS)
    kinds: dict[str, Written] = defaultdict(Written)
    for part in parts:
        for kind, written in part.kinds.items():
            kinds[kind].add(written)
    known = {f"{kind}/{name}": c for kind, w in kinds.items() for name, c in w.files.items()}
    for name, checksum in known.items():
        if not (folder / name).exists() or (folder / name).stat().st_size != checksum.bytes:
            raise OSError(f"a rank's {name} did not arrive whole; do all nodes share run.dir?")
    for kind, written in kinds.items():
        write_metadata(folder / kind, written)
    (folder / ADAM_FILE).write_text(json.dumps({"updates": parts[0].updates}))
    write_checksums(folder, known)


def saved_updates(folder: Path) -> int:
    updates: int = json.loads((folder / ADAM_FILE).read_bytes())["updates"]
    return updates


def _report(folder: Path, rank: int, outcome: Part | OSError) -> None:
    """The rank may be busy or stuck in the next step, and then answers no call for a long time."""
    with suppress(UserError), replacing(folder / REPORTS / str(rank)) as file:  # the call will do
        file.write_bytes(pickle.dumps(outcome))


def read_reports(folder: Path, ranks: int) -> list[Part | OSError] | None:
    """Returns how each rank's writing has ended, once all have said so."""
    files = sorted((folder / REPORTS).glob("[0-9]*"), key=lambda file: int(file.name))
    return [pickle.loads(file.read_bytes()) for file in files] if len(files) == ranks else None


def _in_files(pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
    most = min(_FILE_BYTES, max(_LEAST_FILE_BYTES, _BYTES_OF_ALL_RANKS // dist.get_world_size()))
    file: list[Piece] = []
    size = 0
    for piece in pieces:
        if file and size + piece.values.nbytes > most:
            yield file
            file, size = [], 0
        file.append(piece)
        size += piece.values.nbytes
    if file:
        yield file


def _first_cause(error: BaseException) -> str:
    """Torch answers a failed write with an error of its own, about a position in the file."""
    while not isinstance(error, OSError) and error.__context__:
        error = error.__context__
    return getattr(error, "strerror", None) or str(error)
