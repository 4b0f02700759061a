"""What the APIs have in common: a call comes in, and an answer goes out."""

import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from typing import Any, Literal, NamedTuple

from pydantic import StrictBool

from agentic_rl.agents.call_options import NO_OPTIONS, CallOptions, ScoredToken
from agentic_rl.core.episode import Message
from agentic_rl.core.tool_call import ToolCall
from agentic_rl.gateway.fields import Fields, Json
from agentic_rl.gateway.offer import Offer

POLICY = "policy"  # the name that always means the model being trained
Event = tuple[str | None, Json | str]  # a server-sent event's name and data

_SHOWING = ("user", "tool")
# It is meant for the provider and not for the model, and differs in every request.
_BILLING = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)


class ApiError(Exception):
    def __init__(self, status: HTTPStatus, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code
        self.model: str | None = None  # the one that the refused request named


class Progress(NamedTuple):
    """What a client may be shown so far of one choice."""

    choice: int
    repairs: int  # each of which began the reply anew
    reasoning: str
    text: str
    prompt_tokens: int


@dataclass(frozen=True)
class Call:
    prompt: list[Message] | str
    sampling: Json  # the fields of `SamplingSettings`; None where the request gives none
    stop: tuple[str, ...] = ()
    offer: Offer = field(default_factory=Offer)
    count: int = 1
    schema: Json | None = None
    options: CallOptions = NO_OPTIONS
    model: str = POLICY
    prefill: str = ""  # unlike a last message of the assistant's, it is part of the answer
    train: bool = True
    id: str = field(default_factory=lambda: uuid.uuid4().hex, compare=False)  # of its answer
    on_progress: Callable[[Progress], None] | None = None


@dataclass(frozen=True)
class Choice:
    text: str
    calls: tuple[ToolCall, ...]
    ending: Literal["stop", "length", "tool_calls"]
    stop: str | None = None  # the string that ended it, which `text` lacks
    reasoning: str = ""
    tokens: tuple[ScoredToken, ...] = ()


@dataclass(frozen=True)
class Answer:
    id: str
    choices: list[Choice]
    prompt_tokens: int
    sampled_tokens: int


class Events(ABC):
    """One stream's events. A choice's reasoning all comes before its text."""

    def begin(self, prompt_tokens: int) -> Iterator[Event]:
        return iter(())

    @abstractmethod
    def more(self, choice: int, reasoning: str, text: str) -> Iterator[Event]: ...

    @abstractmethod
    def keep_alive(self) -> Iterator[Event]:
        """An event with data, as some clients do not count a comment as a sign of life."""

    @abstractmethod
    def end(self, rest: Answer) -> Iterator[Event]:
        """Its choices have only the reasoning and the text that were not yet sent."""

    @abstractmethod
    def failure(self, error: ApiError) -> Iterator[Event]: ...


class Request(Fields, ABC):
    """A request's body."""

    INERT = "seed user metadata service_tier priority request_id cache_salt"

    model: str = POLICY
    stream: bool | None = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    prefill: str | None = None  # these two are our own, as on `chat.complete`
    train: StrictBool | None = None
    min_p: float | None = None  # the rest are vLLM's and its kin's
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    stop_token_ids: tuple[int, ...] | None = None
    chat_template_kwargs: Json | None = None
    enable_thinking: bool | None = None

    @abstractmethod
    def call(self) -> Call: ...

    def whole_call(self) -> Call:
        """The call, with the fields that every API has."""
        call = self.call()
        messages = call.prompt if isinstance(call.prompt, list) else []
        if self.prefill and messages and messages[-1]["role"] == "assistant":
            raise ValueError("give either prefill or a last message of the assistant's, not both")
        if any(isinstance(m["content"], list) and m["role"] not in _SHOWING for m in messages):
            raise ValueError("only a user's message or a tool's result can have an image")
        options = self._options(call)
        is_bound = call.schema is not None or options.must_call or options.pattern is not None
        if self.min_tokens and is_bound:
            raise ValueError("min_tokens cannot go with a format or a forced call, which ends it")
        return replace(
            call,
            prompt=_without_billing(messages) or call.prompt,
            options=options,
            model=self.model,
            prefill=self.prefill or "",
            train=self.train is not False,
        )

    @abstractmethod
    def response(self, answer: Answer) -> Json: ...

    @abstractmethod
    def events(self, id: str) -> Events: ...

    @staticmethod
    def error(error: ApiError) -> Json:
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(error), "type": kind, "param": None, "code": error.code}}

    def _options(self, call: Call) -> CallOptions:
        arguments = self.chat_template_kwargs or {}
        switches = (arguments.get("enable_thinking"), self.enable_thinking, call.options.thinks)
        return replace(
            call.options,
            # The Agents SDK sends the effort `none` for an agent that has asked for nothing.
            hints={name: value for name, value in call.options.hints.items() if value != "none"},
            must_call=call.offer.must_call,
            thinks=next((switch for switch in switches if isinstance(switch, bool)), None),
            template=arguments,
        )

    def _sampling(self, max_new_tokens: int | None, **others: Any) -> Json:
        return others | {
            "max_new_tokens": max_new_tokens,
            "min_new_tokens": self.min_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": None if self.top_k in (0, -1) else self.top_k,
            "min_p": self.min_p,
            "repetition_penalty": self.repetition_penalty,
            "stop_ids": self.stop_token_ids,
        }


def hints(**given: Any) -> Json:
    """Those of these arguments for the chat template that the request has."""
    return {name: value for name, value in given.items() if value is not None}


def _without_billing(messages: list[Message]) -> list[Message]:
    kept = []
    for message in messages:
        if message["role"] in ("system", "developer") and _BILLING.search(message["content"]):
            if text := _BILLING.sub("", message["content"]):
                kept.append(message | {"content": text})
        else:
            kept.append(message)
    return kept
