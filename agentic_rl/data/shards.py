"""The files that a path stands for: itself, a folder's shards, or those that match a glob."""

import glob
import lzma
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import pyarrow as pa

from agentic_rl.errors import UserError

JSON, CSV, PARQUET = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv"), ".parquet"
_XZ = ".xz"
_COMPRESSED = (".gz", ".bz2", ".zst", ".lz4", _XZ)
_NOT_A_SHARD = re.compile(r"(^|/)(_|(readme|licen[cs]e)(\.txt)?$)|\.md$", re.IGNORECASE)
_SPLIT = re.compile(
    r"(?<![a-z])(train|test|val(?=idation|id\b|\b|_)|dev|eval)(?:idation|id)?(?![a-z])"
)


def is_glob(path: Path) -> bool:
    return not path.exists() and glob.has_magic(str(path))


def shard_files(path: Path) -> list[Path]:
    """Returns the files in the order of their names, with 10 after 9."""
    if is_glob(path):
        root = next(folder for folder in path.parents if folder.exists())  # it may hold a `[`
        found = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    elif path.is_dir():
        root, found = path, glob.glob("**", root_dir=path, recursive=True)  # noqa: PTH207
        found = [name for name in found if not _NOT_A_SHARD.search(name)]
    else:
        return [path]
    names = sorted((name for name in found if not (root / name).is_dir()), key=_natural)
    if not names:
        raise UserError(f"{path} {'has' if path.is_dir() else 'matches'} no files")
    if path.is_dir():
        _require_one_set(path, names)
    return [root / name for name in names]


def _natural(name: str) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def _require_one_set(folder: Path, names: list[str]) -> None:
    """A folder that was downloaded whole has held-out tasks too, or files that describe it."""
    by_format = {format_of(Path(name)): name for name in names}
    by_split = {found[1]: name for name in names if (found := _SPLIT.search(name.lower()))}
    for kind, files in (("formats", by_format), ("splits", by_split)):
        if len(files) > 1:
            first, second, *_ = files.values()
            raise UserError(
                f"{folder} has files of several {kind}, such as {first} and {second}. Choose "
                "among them with a glob, such as train-*.parquet"
            )


def format_of(file: Path) -> str:
    """Returns the suffix that a file has once it is decompressed."""
    name = Path(file.name.lower())
    return Path(name.stem).suffix if name.suffix in _COMPRESSED else name.suffix


@contextmanager
def decompressed(file: Path) -> Iterator[IO[bytes]]:
    """Yields the file's contents. A compressed one is copied, as readers go back and forth."""
    if (suffix := file.suffix.lower()) not in _COMPRESSED:
        with file.open("rb") as plain:
            yield plain
        return
    with tempfile.TemporaryFile() as copy:
        try:
            with lzma.open(file) if suffix == _XZ else pa.input_stream(file) as stream:
                shutil.copyfileobj(stream, copy)
        except (EOFError, lzma.LZMAError) as error:
            raise OSError(error) from error
        copy.seek(0)
        yield copy
