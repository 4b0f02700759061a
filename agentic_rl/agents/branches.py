"""From a conversation's text to its ids, reusing those of the earlier turn that it continues."""

import threading
from dataclasses import dataclass, replace

from agentic_rl.agents.pictures import Vision
from agentic_rl.agents.piece_cache import PieceCache
from agentic_rl.agents.recording import Recording
from agentic_rl.agents.text import TextCodec
from agentic_rl.agents.text_index import TextIndex
from agentic_rl.core.episode import Message, Turn
from agentic_rl.core.picture import Picture


@dataclass(frozen=True)
class Prompt:
    """All that the model is to read, and the part of it that is not its parent turn's."""

    text: str
    ids: list[int]
    pictures: tuple[Picture, ...]
    parent: int | None
    new_ids: list[int]
    new_pictures: tuple[Picture, ...]


@dataclass(frozen=True)
class _Branch:
    """The conversation up to the end of a turn."""

    turn: int | None  # None for the empty start, and for a prefix from another episode
    length: int
    pictures: tuple[Picture, ...] = ()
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

    def prompt(self, text: str, pictures: tuple[Picture, ...]) -> Prompt:
        """The ids of the longest branch that `text` continues, then the encoding of the rest."""
        with self._lock:
            branch = self._longest_within(text, pictures)
            self._has_forked |= branch is not self._latest
            kept = self._ids_of(branch)
            added = self._encode(text[branch.length :], continues=bool(kept))
        new_pictures = pictures[len(branch.pictures) :]
        if self._vision:
            added = self._vision.expanded(added, new_pictures)
        new_ids = kept + added if branch.turn is None else added
        return Prompt(text, kept + added, pictures, branch.turn, new_ids, new_pictures)

    def add(self, prompt: Prompt, turn: Turn, reply_text: str, history: list[Message]) -> int:
        """Record the turn, and return its index. `reply_text` spells all its sampled ids."""
        index = self._recording.add(replace(turn, pictures=prompt.new_pictures), history)
        text = prompt.text + reply_text
        self._keep(_Branch(index, len(text), prompt.pictures), text, prompt.ids + turn.sampled_ids)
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

    def _longest_within(self, text: str, pictures: tuple[Picture, ...]) -> _Branch:
        """The branch that `text` continues.

        Comparing rendered text covers every template alike. If the template or the agent has
        rewritten a reply, its branch no longer matches, and the next turn forks before it.
        """
        within = self._by_text.prefixes_of(text[:-1])  # a turn needs some context of its own
        seen = (branch for branch in within if branch.turn not in self._recording.dropped)
        return next(b for b in seen if b.pictures == pictures[: len(b.pictures)])

    def _ids_of(self, branch: _Branch) -> list[int]:
        if branch is self._latest:
            return self._latest_ids
        if branch.turn is None:
            return list(branch.given_ids)
        return self._recording.sequence(branch.turn)

    def _encode(self, text: str, *, continues: bool) -> list[int]:
        if not self._has_forked:  # no text comes twice
            return self._codec.encode(text, continues=continues)
        return self._pieces.encode(text, continues=continues, room=self._recording.stored_ids)
