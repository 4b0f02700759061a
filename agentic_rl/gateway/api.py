"""What the APIs have in common: a call comes in, and an answer goes out."""

import asyncio
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from http import HTTPStatus
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, StrictBool

from agentic_rl.agents.dialogue import ContextFullError, Dialogue, Exchange, Reply
from agentic_rl.agents.external import never_greedy
from agentic_rl.agents.messages import normalised_message
from agentic_rl.agents.schemas import with_schema
from agentic_rl.core.episode import Message
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.core.tool_call import ToolCall, ToolSchema
from agentic_rl.gateway.config import GatewayConfig
from agentic_rl.gateway.images import checked_part

POLICY = "policy"  # the name that always means the model being trained
Json = dict[str, Any]
Event = tuple[str | None, Json | str]  # a server-sent event's name and data

_NEARLY_GREEDY = 0.01  # clients send such a temperature for 0, and engines take none below it
_SHOWING = ("user", "tool")
_NOT_RUN = "not run, as another call in the same reply is malformed"
_NOTHING = Exchange(Reply("", "length"), "", turn=-1, prompt_tokens=0, sampled_tokens=0)


def as_content(content: Any) -> Any:
    """Returns text, or a list of parts if there is an image among them."""
    if not isinstance(content, list):
        return "" if content is None else content
    parts = list(map(checked_part, content))
    return normalised_message({"role": "user", "content": parts}, "content")["content"]


Content = Annotated[str | list[Json], BeforeValidator(as_content)]
Stops = Annotated[
    tuple[str, ...], BeforeValidator(lambda s: [s] if isinstance(s, str) else s or ())
]


class ApiError(Exception):
    def __init__(self, status: HTTPStatus, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code
        self.model: str | None = None  # the one that the refused request named


@dataclass(frozen=True)
class Call:
    prompt: list[Message] | str
    sampling: Json  # the fields of `SamplingSettings`; None where the request gives none
    stop: tuple[str, ...] = ()
    tools: list[ToolSchema] = field(default_factory=list)
    count: int = 1
    schema: Json | None = None
    model: str = POLICY
    prefill: str = ""  # unlike a last message of the assistant's, it is part of the answer
    train: bool = True


@dataclass(frozen=True)
class Choice:
    text: str
    calls: tuple[ToolCall, ...]
    ending: Literal["stop", "length", "tool_calls"]
    stop: str | None = None  # the string that ended it, which `text` lacks
    reasoning: str = ""


@dataclass(frozen=True)
class Answer:
    id: str
    choices: list[Choice]
    prompt_tokens: int
    sampled_tokens: int


def _choice(exchange: Exchange, call: Call) -> Choice:
    """The reply as the client gets it.

    A malformed call is shown as text, since a client may raise on it. A prefill is left out
    if the client has it as a message.
    """
    reply, begun = exchange.reply, exchange.prefill if call.prefill else ""
    if reply.tool_calls and not any(each.error for each in reply.tool_calls):
        text = reply.text if call.prefill else reply.text.removeprefix(exchange.prefill.strip())
        return Choice(text, reply.tool_calls, "tool_calls", reasoning=reply.reasoning)
    text = exchange.answer.removeprefix(exchange.prefill)
    if stop := min((stop for stop in call.stop if stop in text), key=text.index, default=None):
        return Choice(begun + text[: text.index(stop)], (), "stop", stop, reply.reasoning)
    return Choice(begun + text, (), reply.finish_reason, reasoning=reply.reasoning)


class Request(BaseModel, ABC):
    """A request's body.

    Unknown keys are ignored. One that would change the answer but is not supported is declared
    with a type that allows only its default, so that validation refuses it.
    """

    model: str = POLICY
    stream: bool | None = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    prefill: str | None = None  # these two are our own, as on `chat.complete`
    train: StrictBool | None = None

    @abstractmethod
    def call(self) -> Call: ...

    def whole_call(self) -> Call:
        """The call, with the fields that every API has."""
        call = self.call()
        if (
            self.prefill
            and isinstance(call.prompt, list)
            and call.prompt[-1]["role"] == "assistant"
        ):
            raise ValueError("give either prefill or a last message of the assistant's, not both")
        messages = call.prompt if isinstance(call.prompt, list) else []
        if any(isinstance(m["content"], list) and m["role"] not in _SHOWING for m in messages):
            raise ValueError("only a user's message or a tool's result can have an image")
        train = self.train is not False
        return replace(call, model=self.model, prefill=self.prefill or "", train=train)

    @abstractmethod
    def response(self, answer: Answer) -> Json: ...

    @abstractmethod
    def events(self, answer: Answer) -> Iterator[Event]: ...

    @staticmethod
    def error(error: ApiError) -> Json:
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(error), "type": kind, "param": None, "code": error.code}}

    def _sampling(self, max_new_tokens: int | None, **others: Any) -> Json:
        top_k = None if self.top_k in (0, -1) else self.top_k
        shared = {"temperature": self.temperature, "top_p": self.top_p, "top_k": top_k}
        return shared | {"max_new_tokens": max_new_tokens} | others


@dataclass
class Attempt:
    """The turns that one request adds to a dialogue, to `drop` if its answer never arrives."""

    dialogue: Dialogue
    must_sample: bool = False  # a greedy request that is to be trained then samples as usual
    turns: list[int] = field(default_factory=list)

    async def answer(self, call: Call, usual: SamplingSettings, gateway: GatewayConfig) -> Answer:
        given = {name: value for name, value in call.sampling.items() if value is not None}
        settings = replace(usual, stop=call.stop, **({} if gateway.ignore_sampling else given))
        settings = with_schema(settings, call.schema)
        if self.must_sample and call.train:
            settings = never_greedy(settings, usual)
        if settings.temperature < _NEARLY_GREEDY:
            settings = replace(settings, temperature=0.0)
        tasks = [
            asyncio.create_task(self._exchange(call, settings, gateway.repairs))
            for _ in range(call.count)
        ]
        try:
            exchanges = await asyncio.gather(*tasks)
        except ContextFullError:
            if not (gateway.empty_reply_when_full and self.dialogue.recording.turns):
                raise
            exchanges = [_NOTHING] * call.count
        finally:
            for task in tasks:
                task.cancel()
        if settings.max_new_tokens < usual.max_new_tokens:  # many clients always send a large one
            for turn in self.turns:
                self.dialogue.recording.note_own_cap(turn)
        choices = [_choice(exchange, call) for exchange in exchanges]
        sampled = sum(exchange.sampled_tokens for exchange in exchanges)
        return Answer(uuid.uuid4().hex, choices, exchanges[0].prompt_tokens, sampled)

    def drop(self) -> None:
        self.dialogue.recording.dropped.update(self.turns)

    async def _exchange(self, call: Call, settings: SamplingSettings, repairs: int) -> Exchange:
        """The reply for the client. After a malformed tool call, the model is told and asked again.

        The client's reward is for the reply that it gets, so those before it are not trained.
        """
        if isinstance(call.prompt, str):
            prompt = call.prompt + call.prefill
            rest = self._noted(await self.dialogue.continuation(prompt, settings, train=call.train))
            return replace(rest, answer=call.prefill + rest.answer, prefill=call.prefill)
        begun = [{"role": "assistant", "content": call.prefill}] if call.prefill else []
        messages = [*call.prompt, *begun]
        ask = partial(self.dialogue.reply, tools=call.tools, settings=settings, train=call.train)
        exchange = self._noted(await ask(messages))
        for _ in range(repairs):
            reply = exchange.reply
            if reply.finish_reason == "length" or not any(c.error for c in reply.tool_calls):
                break
            errors = (c.result(f"Error: {c.error or _NOT_RUN}") for c in reply.tool_calls)
            if messages[-1]["role"] == "assistant":  # a prefill, which the reply includes
                messages.pop()
            messages += [reply.message, *errors]
            try:
                repaired = self._noted(await ask(messages))
            except ContextFullError:  # the client's own prompt fitted, so it gets its reply
                break
            self.dialogue.recording.leave_untrained(exchange.turn)
            exchange = repaired
        return exchange

    def _noted(self, exchange: Exchange) -> Exchange:
        self.turns.append(exchange.turn)
        return exchange
