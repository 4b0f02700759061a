"""What happened in one episode. The agent never sees it."""

import threading
from collections import Counter
from dataclasses import replace
from typing import Any

from agentic_rl.core.episode import Message, Turn
from agentic_rl.core.splicing import Splicer, self_contained
from agentic_rl.core.tool_call import ToolCall
from agentic_rl.runtime.service_calls import ServiceCalls


class Recording(ServiceCalls):
    """The gateway adds to it from a thread of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[Message] = []  # of the latest call, with its reply
        self.ran_out_of_context = False  # at any call
        self.is_full = False  # at the latest: an agent may shorten its history and go on
        self.sampler_error: Exception | None = None
        self.dropped: set[int] = set()  # turns that the agent never got
        self.counts: Counter[str] = Counter()
        self.notes: dict[str, Any] = {}
        self._turns: list[Turn] = []
        self._splicer = Splicer()
        self._lock = threading.Lock()

    def add(self, turn: Turn, history: list[Message]) -> int:
        with self._lock:
            self._turns.append(self._splicer.add(turn))
            self.messages = [*history, turn.message]
            self.is_full = False
            return len(self._turns) - 1

    def note_full_context(self) -> None:
        """Say that the latest call had no room for a reply, or for the end of one."""
        self.ran_out_of_context = self.is_full = True

    def sequence(self, turn: int) -> list[int]:
        """The ids of a turn's whole prompt and of its reply. `turn` is as `add` returned it."""
        return self._splicer.sequence(turn)

    @property
    def stored_ids(self) -> int:
        """How many ids the turns hold, without those that they repeat."""
        return self._splicer.stored_ids

    def count_calls(self, calls: list[ToolCall]) -> None:
        malformed = sum(bool(call.error) for call in calls)
        with self._lock:
            self.counts.update(tool_calls=len(calls), malformed_calls=malformed)

    def leave_untrained(self, turn: int) -> None:
        """Keep the turn in the episode, but train none of its tokens."""
        with self._lock:
            self._turns[turn] = replace(self._turns[turn], train=False)

    def credit(self, reward: float) -> None:
        with self._lock:
            if not (kept := self._kept()):
                raise RuntimeError("there is no reply yet to credit with a reward")
            turn = self._turns[kept[-1]]
            self._turns[kept[-1]] = replace(turn, reward=turn.reward + reward)

    @property
    def turns(self) -> list[Turn]:
        with self._lock:
            places = {old: new for new, old in enumerate(self._kept())}
            turns = (self._turns[old] for old in places)
            kept = [t if t.parent is None else replace(t, parent=places[t.parent]) for t in turns]
            return self_contained(kept)

    def _kept(self) -> list[int]:
        """All but the dropped turns. One that a kept turn continues was seen, so it stays."""
        kept = set(range(len(self._turns))) - self.dropped
        for index in reversed(range(len(self._turns))):
            if index in kept and (parent := self._turns[index].parent) is not None:
                kept.add(parent)
        return sorted(kept)
