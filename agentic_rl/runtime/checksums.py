"""A folder's list of its files' sizes and checksums."""

import json
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import xxhash

CHECKSUMS_FILE = "checksums.json"
_BLOCK_BYTES = 2**22
_READERS = 16  # a network file system needs many streams to reach its speed


class Checksum(NamedTuple):
    bytes: int
    xxh3_128: str


def checksum(file: Path) -> Checksum:
    """Returns a file's checksum, having flushed it and dropped it from the page cache.

    A file that was just written is thus hashed from memory, and the next reading tests the disk.
    """
    digest = xxhash.xxh3_128()
    with file.open("rb", buffering=0) as stream:
        while block := stream.read(_BLOCK_BYTES):
            digest.update(block)
        if os.access(file, os.W_OK):  # a read-only file system may refuse to flush
            os.fsync(stream.fileno())
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return Checksum(stream.tell(), digest.hexdigest())


def write_checksums(folder: Path, known: Mapping[str, Checksum]) -> None:
    """Lists every file under `folder`, and reads only those whose checksums are not yet known.

    The lists of its subfolders count as known, and are merged into this one.
    """
    found = dict(known)
    for inner in list(folder.rglob(CHECKSUMS_FILE)):
        place = inner.parent.relative_to(folder)
        found |= {str(place / name): value for name, value in read_checksums(inner.parent).items()}
        inner.unlink()
    seen = {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}
    names = sorted(seen | found.keys())  # a listing may lag behind what other nodes have written
    listed = {name: (found.get(name) or checksum(folder / name))._asdict() for name in names}
    (folder / CHECKSUMS_FILE).write_text(json.dumps(listed, indent=2))


def read_checksums(folder: Path) -> dict[str, Checksum]:
    listed = json.loads((folder / CHECKSUMS_FILE).read_bytes())
    return {name: Checksum(**fields) for name, fields in dict(listed).items()}


def first_mismatch(folder: Path, expected: Mapping[str, Checksum]) -> str | None:
    """Says how a file differs from its checksum, if one does. Sizes are compared first."""
    for name, value in expected.items():
        if not (folder / name).is_file():
            return f"{name} is missing"
        if (size := (folder / name).stat().st_size) != value.bytes:
            return f"{name} has {size} bytes, not {value.bytes}"
    readers = ThreadPoolExecutor(_READERS)
    try:
        found = zip(expected, readers.map(checksum, (folder / n for n in expected)), strict=True)
        changed = next((name for name, value in found if value != expected[name]), None)
    finally:
        readers.shutdown(cancel_futures=True)
    return changed and f"{changed} does not match its checksum"
