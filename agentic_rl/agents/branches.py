"""From a conversation's text to its ids, reusing those of the earlier turns that it repeats."""

import hashlib
import itertools
import re
import threading
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Generic, Protocol, TypeVar

from agentic_rl.agents.dialogue import Recording
from agentic_rl.agents.images import Vision
from agentic_rl.agents.text import TextCodec
from agentic_rl.core.episode import Message, Turn
from agentic_rl.core.sampling import Image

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


class Encode(Protocol):
    def __call__(self, text: str, *, continues: bool) -> list[int]: ...


class PieceCache:
    """Encodes as `encode` does, but caches each piece from one added token to the next."""

    def __init__(self, tokenizer: Any, encode: Encode) -> None:
        self._tokenizer, self._encode = tokenizer, encode
        self._pieces: dict[str, list[int]] = {}
        self._held_ids = 0

    def encode(self, text: str, *, continues: bool, room: int) -> list[int]:
        """The text's ids. Beside its pieces, the cache keeps others of about `room` ids."""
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


@dataclass(frozen=True)
class Prompt:
    """All that the model is to read, and the part of it that is not its parent turn's."""

    text: str
    ids: list[int]
    images: tuple[Image, ...]
    parent: int | None
    new_ids: list[int]
    new_images: tuple[Image, ...]


@dataclass(frozen=True)
class _Branch:
    """The conversation up to the end of a turn."""

    turn: int | None  # None for the empty start, and for a prefix from another episode
    length: int
    images: tuple[Image, ...] = ()
    given_ids: tuple[int, ...] = ()  # of such a prefix; the recording has a turn's


class Branches:
    """One episode's branches. The gateway uses them from a thread of its own."""

    def __init__(self, codec: TextCodec, vision: Vision | None, recording: Recording) -> None:
        self._codec, self._vision, self._recording = codec, vision, recording
        self._by_text = TextIndex[_Branch]()
        self._pieces = PieceCache(codec.tokenizer, codec.encode)
        self._has_forked = False
        self._lock = threading.Lock()
        self.take_over("", [])

    def prompt(self, text: str, images: tuple[Image, ...]) -> Prompt:
        """The ids of the longest branch that `text` continues, then the encoding of the rest."""
        with self._lock:
            branch = self._longest_within(text, images)
            self._has_forked |= branch is not self._latest
            kept = self._ids_of(branch)
            added = self._encode(text[branch.length :], continues=bool(kept))
        new_images = images[len(branch.images) :]
        if self._vision:
            added = self._vision.expanded(added, new_images)
        new_ids = kept + added if branch.turn is None else added
        return Prompt(text, kept + added, images, branch.turn, new_ids, new_images)

    def add(self, prompt: Prompt, turn: Turn, reply_text: str, history: list[Message]) -> int:
        """Record the turn, and return its index. `reply_text` spells all its sampled ids."""
        index = self._recording.add(replace(turn, images=prompt.new_images), history)
        text = prompt.text + reply_text
        self._keep(_Branch(index, len(text), prompt.images), text, prompt.ids + turn.sampled_ids)
        return index

    def prefix(self) -> tuple[str, list[int]]:
        """The text and ids of the latest branch."""
        return self._latest_text, self._latest_ids

    def take_over(self, text: str, ids: list[int]) -> None:
        """Add another episode's `prefix` as a branch."""
        self._keep(_Branch(None, len(text), given_ids=tuple(ids)), text, ids)

    def _keep(self, branch: _Branch, text: str, ids: list[int]) -> None:
        with self._lock:
            self._by_text.add(text, branch)
            self._latest, self._latest_text, self._latest_ids = branch, text, ids

    def _longest_within(self, text: str, images: tuple[Image, ...]) -> _Branch:
        """The branch that `text` continues.

        Comparing rendered text covers every template alike. If the template or the agent has
        rewritten a reply, its branch no longer matches, and the next turn forks before it.
        """
        within = self._by_text.prefixes_of(text[:-1])  # a turn needs some context of its own
        seen = (branch for branch in within if branch.turn not in self._recording.dropped)
        return next(b for b in seen if b.images == images[: len(b.images)])

    def _ids_of(self, branch: _Branch) -> list[int]:
        if branch is self._latest:
            return self._latest_ids
        if branch.turn is None:
            return list(branch.given_ids)
        return self._recording.splicer.sequence(branch.turn)

    def _encode(self, text: str, *, continues: bool) -> list[int]:
        if not self._has_forked:  # no text comes twice
            return self._codec.encode(text, continues=continues)
        room = self._recording.splicer.stored_ids
        return self._pieces.encode(text, continues=continues, room=room)
