"""Finding what a turn's context repeats of earlier turns, so that an episode grows linearly."""

import itertools
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from agentic_rl.core.episode import Turn
from agentic_rl.core.prefix import common_length
from agentic_rl.core.spans import Part, Sequences, Span, SplicedIds, parts_of, sliced

_Ids = NDArray[np.int32]
_BLOCK = 32  # ids. A repeat of twice as many holds a whole block, and so is always found
_BLOCK_BYTES = 4 * _BLOCK


class Splicer:
    """Takes an episode's turns in order, and replaces the ids that they repeat by spans.

    As rsync does, it indexes recent sequences in blocks, looks up each position of a new prompt,
    and widens every match. Turns are left as they are until the episode first forks.
    """

    def __init__(self) -> None:
        self.sequences = Sequences()
        self._recent: dict[int, _Ids] = {}  # by turn, oldest first
        self._blocks: dict[bytes, tuple[int, int]] = {}  # the latest turn to have it, and where
        self._recent_ids = self.stored_ids = 0

    def add(self, turn: Turn) -> Turn:
        index = len(self.sequences.parts)
        context = list(turn.context_ids)
        parts: list[Part] = [context]
        if self._recent or turn.parent != (index - 1 if index else None):
            if not self._recent:  # with no fork so far, the last turn has every id
                self._index(index - 1, _array(self.sequence(index - 1)))
            inherited = [] if turn.parent is None else self.sequence(turn.parent)
            ids = _array([*inherited, *context, *turn.sampled_ids])
            prompt = ids[: len(ids) - len(turn.sampled_ids)]
            whole = _with_gaps_filled(self._repeats(prompt), prompt)
            own = sliced(whole, len(inherited), len(prompt))
            parts = own if any(isinstance(part, Span) for part in own) else parts
            self._index(index, ids)
        self.sequences.add(turn.parent, parts, turn.sampled_ids)
        self.stored_ids += len(turn.sampled_ids) + sum(len(p) for p in parts if isinstance(p, list))
        self._forget_oldest()
        if any(isinstance(part, Span) for part in parts):
            return replace(turn, context_ids=SplicedIds(parts, self.sequences))
        return replace(turn, context_ids=context)

    def sequence(self, turn: int) -> list[int]:
        return self.sequences.read(self.sequences.whole(turn))

    def _repeats(self, prompt: _Ids) -> list[tuple[int, Span]]:
        """Spans that the prompt repeats, in order, each with its position there."""
        found: list[tuple[int, Span]] = []
        data, at = prompt.tobytes(), 0
        while at + _BLOCK <= len(prompt):
            if not (match := self._blocks.get(data[4 * at : 4 * at + _BLOCK_BYTES])):
                at += 1
                continue
            turn, there = match
            source = self._recent[turn]
            first = at - common_length(prompt[:at][::-1], source[:there][::-1])
            after = common_length(prompt[at:], source[there:])
            while found and found[-1][0] >= first:  # this match covers that one
                found.pop()
            if found:
                first = max(first, _end(*found[-1]))
            found.append((first, Span(turn, there - (at - first), there + after)))
            at += after
        return found

    def _index(self, turn: int, ids: _Ids) -> None:
        self._recent[turn] = ids
        self._recent_ids += len(ids)
        places = zip(itertools.repeat(turn), range(0, len(ids), _BLOCK), strict=False)
        self._blocks.update(reversed(list(zip(_blocks(ids), places, strict=False))))

    def _forget_oldest(self) -> None:
        """The index has room for twice the stored ids.

        So if an agent returns to a conversation that was forgotten, storing it again makes room.
        """
        while len(self._recent) > 2 and self._recent_ids > 2 * self.stored_ids:
            ids = self._recent.pop(oldest := next(iter(self._recent)))
            self._recent_ids -= len(ids)
            for block in _blocks(ids):
                if self._blocks.get(block, (None,))[0] == oldest:
                    del self._blocks[block]


def spliced(turns: Iterable[Turn]) -> list[Turn]:
    """The same turns, with spans for what they repeat. It spells out one context at a time."""
    return list(map(Splicer().add, turns))


def self_contained(turns: list[Turn]) -> list[Turn]:
    """The same turns, with spans that index this list, even if turns were removed or edited."""
    used = {t.context_ids.sequences for t in turns if isinstance(t.context_ids, SplicedIds)}
    if not used:
        return turns
    own = Sequences()
    for turn in turns:
        own.add(turn.parent, parts_of(turn.context_ids), turn.sampled_ids)
    return turns if all(each.parts == own.parts for each in used) else spliced(turns)


def _array(ids: list[int]) -> _Ids:
    return np.fromiter(ids, np.int32, len(ids))


def _blocks(ids: _Ids) -> list[bytes]:
    return ids[: len(ids) - len(ids) % _BLOCK].view(f"V{_BLOCK_BYTES}").tolist()


def _end(position: int, span: Span) -> int:
    return position + span.stop - span.start


def _with_gaps_filled(repeats: list[tuple[int, Span]], prompt: _Ids) -> list[Part]:
    parts: list[Part] = []
    done = 0
    for position, span in repeats:
        parts += (prompt[done:position].tolist(), span)
        done = _end(position, span)
    return [part for part in (*parts, prompt[done:].tolist()) if part]
