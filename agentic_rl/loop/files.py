"""Writing files and folders so that a crash leaves the old one or the new one, never a part."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path for the caller to create. On success, it becomes `path`."""
    scratch, old = (path.with_name(f".{path.name}.{suffix}") for suffix in ("partial", "old"))
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(scratch)
    try:
        yield scratch
        _flush(scratch)
        if path.is_dir():  # a rename cannot replace a folder
            remove(old)
            path.rename(old)
        scratch.replace(path)
        remove(old)
    finally:
        remove(scratch)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
