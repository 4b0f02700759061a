"""Encoding a rewritten conversation without tokenizing again the pieces that it has kept."""

import itertools
import re
from functools import lru_cache
from typing import Any, Protocol


class Encode(Protocol):
    def __call__(self, text: str, *, continues: bool) -> list[int]: ...


class PieceCache:
    """Gives the same ids as `encode` does. A piece runs from one added token to the next."""

    def __init__(self, tokenizer: Any, encode: Encode) -> None:
        self._tokenizer, self._encode = tokenizer, encode
        self._pieces: dict[str, list[int]] = {}
        self._held_ids = 0

    def encode(self, text: str, *, continues: bool, room: int) -> list[int]:
        """Beside this text's pieces, it keeps others of about `room` ids."""
        starts = [found.start() for found in _boundary(self._tokenizer).finditer(text)]
        first, *rest = (text[a:b] for a, b in itertools.pairwise([0, *starts, len(text)]))
        ids = self._encode(first, continues=continues)
        for piece in rest:
            if piece not in self._pieces:
                self._pieces[piece] = self._encode(piece, continues=True)
                self._held_ids += len(self._pieces[piece])
            ids += self._pieces[piece]
        if self._held_ids > len(ids) + room:
            self._pieces = {piece: self._pieces[piece] for piece in rest}
            self._held_ids = sum(map(len, self._pieces.values()))
        return ids


@lru_cache(maxsize=8)
def _boundary(tokenizer: Any) -> re.Pattern[str]:
    """Matches the added tokens before which a text can be cut without changing its ids.

    The `tokenizers` library first splits a text at the added tokens that are not normalized, and
    then treats each stretch between them alone. A tokenizer written in Python promises no such
    thing. A token is also no boundary if it depends on the text before it, if another's match could
    run into it, or if it starts with a character that the token before it may strip or test.
    """
    splits_first = tokenizer.is_fast and not tokenizer.split_special_tokens
    added = (
        list(tokenizer.backend_tokenizer.get_added_tokens_decoder().values())
        if splits_first
        else []
    )
    free = [t.content for t in added if not (t.normalized or t.lstrip or t.single_word)]
    marks = [mark for mark in free if mark[0] in "<["]
    tails = {t.content[n:] for t in added for n, char in enumerate(t.content) if n and char in "<["}
    safe = [m for m in marks if not any(m.startswith(t) or t.startswith(m) for t in tails)]
    # A longer token that begins with a boundary would be matched in its place.
    bound = {token.content for token in added}.difference(free)
    safe = [mark for mark in safe if not any(other.startswith(mark) for other in bound)]
    return re.compile("|".join(map(re.escape, safe)) or "(?!)")
