"""Writing files and folders so that a crash leaves the old one or the new one, never a part."""

import errno
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from agentic_rl.errors import UserError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path for the caller to create. On success, it becomes `path`."""
    scratch, old = (path.with_name(f".{path.name}.{suffix}") for suffix in ("partial", "old"))
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            remove(scratch)
            yield scratch
            flush(scratch)
            if path.is_dir():  # a rename cannot replace a folder
                remove(old)
                path.rename(old)
            scratch.replace(path)
            _sync(path.parent)
            remove(old)
    finally:
        remove(scratch)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder whose contents then move into `folder`, which must be new or empty.

    It is not replaced, as it may be a mount point, or have the permissions that its user chose.
    """
    scratch, is_new = folder / ".partial", not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    if any(entry != scratch for entry in folder.iterdir()):
        raise FileExistsError(folder)
    remove(scratch)
    try:
        scratch.mkdir()
        yield scratch
        flush(scratch)
        for entry in sorted(scratch.iterdir()):
            entry.rename(folder / entry.name)
    finally:
        remove(scratch)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def write_lines(path: Path, rows: Iterable[Any]) -> None:
    write_text(path, map(json_line, rows))


def write_json(path: Path, value: Any) -> None:
    write_text(path, [json.dumps(value, ensure_ascii=False, default=str, indent=2)])


def json_line(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def write_text(path: Path, lines: Iterable[str]) -> None:
    # A lone surrogate, which JSON allows and UTF-8 does not, is written as its JSON escape.
    with (
        replacing(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace") as file,
    ):
        file.writelines(f"{line}\n" for line in lines)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """For a file that is never edited in place. A link costs nothing, but not all volumes can."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def flush(path: Path) -> None:
    for entry in [*path.rglob("*"), path]:
        _sync(entry)


def _sync(entry: Path) -> None:
    descriptor = os.open(entry, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some file systems cannot do this for a folder
            raise
    finally:
        os.close(descriptor)


def read_object(file: Path) -> dict[str, Any]:
    """The JSON object in a file, or an empty one if there is no such file."""
    try:
        value = json.loads(file.read_bytes()) if file.exists() else {}
    except (OSError, ValueError) as error:
        raise UserError(f"{file} cannot be read: {error}") from error
    if not isinstance(value, dict):
        raise UserError(f"{file} must hold a JSON object")
    return value


def write_object(file: Path, value: dict[str, Any]) -> None:
    file.write_text(json.dumps(value, indent=2) + "\n")
