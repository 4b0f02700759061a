"""Finding the earlier texts that a new one begins with, without keeping them."""

import hashlib
from typing import Generic, TypeVar

T = TypeVar("T")


class TextIndex(Generic[T]):
    """Values filed under texts, of which it holds only the length and a digest."""

    def __init__(self) -> None:
        self._values: dict[int, dict[bytes, list[T]]] = {}

    def add(self, text: str, value: T) -> None:
        self._values.setdefault(len(text), {}).setdefault(text_digest(text), []).append(value)

    def prefixes_of(self, text: str) -> list[T]:
        """The values of the texts that `text` begins with: longest first, then oldest first."""
        found: list[T] = []
        digest, read = hashlib.sha256(), 0
        for length in sorted(self._values):
            if length > len(text):
                break
            digest.update(_as_bytes(text[read:length]))
            found += reversed(self._values[length].get(digest.digest(), ()))
            read = length
        return found[::-1]


def text_digest(text: str) -> bytes:
    return hashlib.sha256(_as_bytes(text)).digest()


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
