"""One episode's calls to a model, wherever that model is, and the record of them."""

import itertools
import threading
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Protocol

from agentic_rl.agents.call_options import NO_OPTIONS, CallOptions, ScoredToken
from agentic_rl.core.episode import Message, Turn
from agentic_rl.core.sampling import FinishReason, SamplingSettings
from agentic_rl.core.splicing import Splicer, self_contained
from agentic_rl.core.tool_call import ToolCall, ToolSchema
from agentic_rl.runtime.service_calls import ServiceCalls

_EVENTS = itertools.count(1)  # orders those of several recordings


class ContextFullError(Exception):
    """The conversation leaves the model no room to reply."""


class RefusedCallError(Exception):
    """An API will not take this call, though it may take others."""


class ApiDownError(Exception):
    """An API failed at every attempt."""


@dataclass(frozen=True)
class Reply:
    text: str  # the answer, without the thought and the tool calls
    finish_reason: FinishReason  # "length" if it was cut off
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""  # the thought, where the model's chat template knows one
    raw_text: str = ""  # all of it, as the model wrote it

    @property
    def message(self) -> Message:
        """The assistant message to append to the conversation."""
        message: Message = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.as_json() for call in self.tool_calls]
        return message


@dataclass(frozen=True)
class Exchange:
    """A reply, with what the gateway and other callers need to know beside it."""

    reply: Reply
    answer: str  # with its tool calls as the model wrote them
    turn: int  # in the recording
    prompt_tokens: int
    sampled_tokens: int
    prefill: str = ""  # the start of `answer` that the caller gave
    tokens: tuple[ScoredToken, ...] = ()  # if the options asked for log-probs


class Recording(ServiceCalls):
    """What happened in one episode, unseen by the agent. The gateway's thread also adds to it."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[Message] = []  # of the latest call but a side call, with its reply
        self.ran_out_of_context = False  # at any call
        self.is_full = False  # at the latest: an agent may shorten its history and go on
        self.replied_at = self.filled_at = 0  # in `_EVENTS`
        self.sampler_error: Exception | None = None
        self.dropped: set[int] = set()  # turns that the agent never got
        self.own_counts: Counter[str] = Counter()
        self.notes: dict[str, Any] = {}
        self.splicer = Splicer()  # holds each turn's ids, by the index that `add` returns
        self._turns: list[Turn] = []
        self._logged: dict[str, float] = {}
        self._has_main_call = False
        self._streams_credit: list[float] | None = None  # while the latest reply is still a stream
        self._lock = threading.Lock()

    def add(self, turn: Turn, history: list[Message]) -> int:
        with self._lock:
            self._turns.append(self.splicer.add(turn))
            self._streams_credit = None
            self._has_main_call |= turn.train
            if turn.train or not self._has_main_call:
                self.messages = [*history, turn.message]
            self.is_full, self.replied_at = False, next(_EVENTS)
            return len(self._turns) - 1

    def note_full_context(self) -> None:
        """Say that the latest call had no room for a reply, or for the end of one."""
        self.ran_out_of_context = self.is_full = True
        self.filled_at = next(_EVENTS)

    def count_calls(self, calls: list[ToolCall]) -> None:
        malformed = sum(bool(call.error) for call in calls)
        with self._lock:
            self.own_counts.update(tool_calls=len(calls), malformed_calls=malformed)

    def log(self, numbers: dict[str, float]) -> None:
        with self._lock:
            self._logged |= numbers

    @property
    def logged(self) -> dict[str, float]:
        with self._lock:
            return dict(self._logged)

    def leave_untrained(self, turn: int) -> None:
        """Keep the turn in the episode, but train none of its tokens."""
        with self._lock:
            self._turns[turn] = replace(self._turns[turn], train=False)

    def note_own_cap(self, turn: int) -> None:
        """Say that the agent chose the turn's length limit, so a cut there truncates nothing."""
        with self._lock:
            if self._turns[turn].finish_reason == "length":
                self._turns[turn] = replace(self._turns[turn], has_own_cap=True)

    def credit(self, reward: float) -> None:
        with self._lock:
            if self._streams_credit is not None:
                self._streams_credit.append(reward)
            elif kept := self._kept():
                self._add_reward(kept[-1], reward)
            else:
                raise RuntimeError("there is no reply yet to credit with a reward")

    def hold_credit(self) -> list[float]:
        """An agent may credit a stream that it has left, before that has become a turn."""
        with self._lock:
            self._streams_credit = []
            return self._streams_credit

    def release_credit(self, held: list[float], turn: int | None) -> None:
        with self._lock:
            if self._streams_credit is held:
                self._streams_credit = None
            if held and turn is not None:
                self._add_reward(turn, sum(held))

    def _add_reward(self, index: int, reward: float) -> None:
        turn = self._turns[index]
        self._turns[index] = replace(turn, reward=turn.reward + reward)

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


class Dialogue(Protocol):
    recording: Recording

    async def reply(
        self,
        messages: list[Message],
        tools: list[ToolSchema],
        settings: SamplingSettings,
        *,
        train: bool = True,
        options: CallOptions = NO_OPTIONS,
    ) -> Exchange:
        """The model's next reply. A last message of the assistant's is a prefill, and begins it.

        With `train` false it is a side call, whose reply is only context for later ones.
        """
        ...

    async def continuation(
        self,
        prompt: str,
        settings: SamplingSettings,
        *,
        train: bool = True,
        options: CallOptions = NO_OPTIONS,
    ) -> Exchange:
        """The model's continuation of a raw prompt, for a caller that applies the template."""
        ...

    def prompt_tokens(
        self, messages: list[Message], tools: list[ToolSchema], options: CallOptions
    ) -> int:
        """How many tokens the model would read for such a `reply`."""
        ...


class ChatModel(Protocol):
    """A model that agents can talk to: the policy, or one behind an API."""

    def dialogue(self, seed: int, group: int) -> Dialogue: ...
