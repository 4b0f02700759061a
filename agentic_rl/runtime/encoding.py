"""Finding a text file's encoding, among those that people usually save in.

No detection library will do: charset-normalizer takes some cp1252 and valid UTF-8 for GBK, and
chardet refuses a GBK file that has only a few Chinese words.
"""

import codecs
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

from agentic_rl.errors import UserError
from agentic_rl.runtime.log import logger

_CHUNK_BYTES = 2**20
_LEAST_CHINESE_SHARE = 0.9


def find_encoding(path: Path, remedy: str, named: str | None = None) -> str:
    """Returns the file's encoding: Unicode if valid, else `named`, else GBK (Chinese Windows)."""
    with path.open("rb") as file:
        return encoding_of(file, path, remedy, named)


def encoding_of(file: IO[bytes], path: Path, remedy: str, named: str | None) -> str:
    unicode = json.detect_encoding(file.read(4))
    if not (line := _first_bad_line(file, unicode)):
        if named and not unicode.startswith(codecs.lookup(named).name):
            logger.warning(f"{path} is valid {unicode}, so it is not read as {named}")
        return unicode
    if unicode != "utf-8":  # it begins as no other encoding does
        raise UserError(f"{path}, line {line}: not {unicode}, as its start is")
    if named:
        if line := _first_bad_line(file, named):
            raise UserError(f"{path}, line {line}: not {named}; {remedy}")
        return named
    if not _first_bad_line(file, "gb18030") and _reads_as_chinese(file):
        logger.warning(f"{path} is not UTF-8, and is read as GBK; if that is wrong, {remedy}")
        return "gb18030"
    raise UserError(f"{path}, line {line}: not {unicode}; {remedy}")


def _first_bad_line(file: IO[bytes], encoding: str) -> int | None:
    line = 1
    try:
        for text in _decoded(file, encoding):
            line += text.count("\n")
    except UnicodeDecodeError as error:
        return line + error.object.count(b"\n", 0, error.start)
    except UnicodeError:  # UTF-16 without its mark
        return line
    return None


def _reads_as_chinese(file: IO[bytes]) -> bool:
    """Whether it gives common characters as GBK. Text that is valid GBK by chance does not."""
    texts = (text for text in _decoded(file, "gb18030") if not text.isascii())
    foreign = [char for char in next(texts, "") if not char.isascii()]
    common = sum(bool(char.encode("gb2312", "ignore")) for char in foreign)
    return common >= _LEAST_CHINESE_SHARE * len(foreign)


def _decoded(file: IO[bytes], encoding: str) -> Iterator[str]:
    file.seek(0)
    return codecs.iterdecode(iter(partial(file.read, _CHUNK_BYTES), b""), encoding)
