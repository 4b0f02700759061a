"""Opening a text file, whichever of the usual encodings it was saved in."""

import codecs
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from agentic_rl.core.errors import UserError

_CHUNK_BYTES = 2**20
_LEAST_CHINESE_SHARE = 0.9


def find_encoding(path: Path, warn: Callable[[str], None], remedy: str) -> str:
    """A form of Unicode, or else GBK, which Windows writes in China."""
    with path.open("rb") as file:
        unicode = json.detect_encoding(file.read(4))
    if not (line := first_bad_line(path, unicode)):
        return unicode
    if unicode == "utf-8" and not first_bad_line(path, "gb18030") and _reads_as_chinese(path):
        warn(f"{path} is not UTF-8, and is read as GBK; if that is wrong, {remedy}")
        return "gb18030"
    raise UserError(f"{path}, line {line}: not {unicode}; {remedy}")


def first_bad_line(path: Path, encoding: str) -> int | None:
    line = 1
    try:
        for text in _decoded(path, encoding):
            line += text.count("\n")
    except UnicodeDecodeError as error:
        return line + error.object.count(b"\n", 0, error.start)
    return None


def _reads_as_chinese(path: Path) -> bool:
    """Other encodings can be valid GBK by chance, but then give characters that nobody uses."""
    texts = (text for text in _decoded(path, "gb18030") if not text.isascii())
    foreign = [char for char in next(texts, "") if not char.isascii()]
    common = sum(bool(char.encode("gb2312", "ignore")) for char in foreign)
    return common >= _LEAST_CHINESE_SHARE * len(foreign)


def _decoded(path: Path, encoding: str) -> Iterator[str]:
    with path.open("rb") as file:
        yield from codecs.iterdecode(iter(partial(file.read, _CHUNK_BYTES), b""), encoding)
