"""OpenAI's /v1/chat/completions and /v1/completions."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from agentic_rl.agents.dialogue import Reply
from agentic_rl.agents.schemas import ANY_OBJECT
from agentic_rl.core.episode import Message
from agentic_rl.core.tool_call import ToolCall, ToolSchema, tool_schema
from agentic_rl.gateway.api import Answer, Call, Choice, Content, Event, Json, Request, Stops

_MAX_CHOICES = 128


class Function(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None

    def as_schema(self) -> ToolSchema:
        parameters = self.parameters or {"type": "object", "properties": {}}
        return tool_schema(self.name, self.description or "", parameters)


class _Schema(BaseModel):
    given: Json | None = Field(None, alias="schema")


class Format(_Schema):
    """What an answer must be. A chat completion nests the schema, and a response does not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    def as_schema(self) -> Json | None:
        if self.type != "json_schema":
            return ANY_OBJECT if self.type == "json_object" else None
        if (schema := (self.json_schema or self).given) is None:
            raise ValueError("the format json_schema needs a schema")
        return schema


class _TextFormat(BaseModel):
    type: Literal["text"]


class _Tool(BaseModel):
    type: Literal["function"]
    function: Function


class _Called(BaseModel):
    name: str
    arguments: str


class _ToolCall(BaseModel):
    id: str
    function: _Called


class _Message(BaseModel):
    """Its other keys, such as `reasoning_content`, are for `normalised` to keep or to refuse."""

    model_config = ConfigDict(extra="allow")

    role: str
    content: Content = ""
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None

    def plain(self) -> Message:
        message = self.model_dump(exclude_none=True, exclude={"tool_calls"})
        calls = [
            ToolCall.parse(call.id, call.function.name, call.function.arguments).as_json()
            for call in self.tool_calls or ()
        ]
        return message | {"tool_calls": calls} if calls else message


class _StreamOptions(BaseModel):
    include_usage: bool | None = False


class _Completion(Request):
    OBJECT: ClassVar[str]

    max_tokens: int | None = None
    n: int | None = Field(None, ge=1, le=_MAX_CHOICES)
    stop: Stops = ()
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stream_options: _StreamOptions | None = None
    logprobs: Literal[False] | None = None
    logit_bias: Json | None = Field(None, max_length=0)

    def _call(self, prompt: list[Message] | str, limit: int | None, tools: list[Json]) -> Call:
        penalties = self.model_dump(include={"presence_penalty", "frequency_penalty"})
        return Call(prompt, self._sampling(limit, **penalties), self.stop, tools, self.n or 1)

    def _body(self, answer: Answer, choices: list[Json]) -> Json:
        names = {"id": answer.id, "object": self.OBJECT, "model": self.model}
        return names | {"created": int(time.time()), "choices": choices}

    def _stream(self, answer: Answer, kind: str, choices: list[Json]) -> Iterator[Event]:
        for choice in choices:
            yield None, self._body(answer, [choice]) | {"object": kind}
        if self.stream_options and self.stream_options.include_usage:
            yield None, self._body(answer, []) | {"object": kind, "usage": _usage(answer)}
        yield None, "[DONE]"


class ChatCompletion(_Completion):
    OBJECT = "chat.completion"

    messages: list[_Message] = Field(min_length=1)
    max_completion_tokens: int | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    response_format: Format | None = None
    functions: None = None
    continue_final_message: bool | None = None  # vLLM's

    def call(self) -> Call:
        last = self.messages[-1]
        asks_for_prefill = self.continue_final_message or (last.model_extra or {}).get("prefix")
        if (last.role == "assistant") != bool(asks_for_prefill):
            raise ValueError(
                "a last message of the assistant's is a prefill, and needs continue_final_message: "
                "true; no other message can be continued"
            )
        tools = [tool.function.as_schema() for tool in self.tools or ()]
        limit = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        messages = [message.plain() for message in self.messages]
        call = self._call(messages, limit, [] if self.tool_choice == "none" else tools)
        return (
            replace(call, schema=self.response_format.as_schema()) if self.response_format else call
        )

    def response(self, answer: Answer) -> Json:
        choices = [
            _entry(index, choice.ending, message=_message(choice))
            for index, choice in enumerate(answer.choices)
        ]
        return self._body(answer, choices) | {"usage": _usage(answer)}

    def events(self, answer: Answer) -> Iterator[Event]:
        choices = []
        for index, choice in enumerate(answer.choices):
            delta = _message(choice)
            for number, call in enumerate(delta.get("tool_calls", ())):
                call["index"] = number
            choices += [_entry(index, None, delta=delta), _entry(index, choice.ending, delta={})]
        return self._stream(answer, "chat.completion.chunk", choices)


class TextCompletion(_Completion):
    OBJECT = "text_completion"

    prompt: str | tuple[str]
    echo: Literal[False] | None = None
    suffix: None = None
    response_format: _TextFormat | None = None
    best_of: Literal[1] | None = None

    def call(self) -> Call:
        if not (prompt := "".join(self.prompt)):
            raise ValueError("the prompt is empty")
        return self._call(prompt, self.max_tokens, [])

    def response(self, answer: Answer) -> Json:
        choices = [_entry(i, c.ending, text=c.text) for i, c in enumerate(answer.choices)]
        return self._body(answer, choices) | {"usage": _usage(answer)}

    def events(self, answer: Answer) -> Iterator[Event]:
        return self._stream(answer, self.OBJECT, self.response(answer)["choices"])


def _entry(index: int, ending: str | None, **content: Any) -> Json:
    return {"index": index, "finish_reason": ending, "logprobs": None, **content}


def _message(choice: Choice) -> Json:
    message = Reply(choice.text, "stop", choice.calls, choice.reasoning).message
    return message | {"content": choice.text or None} if choice.calls else message


def _usage(answer: Answer) -> Json:
    prompt, sampled = answer.prompt_tokens, answer.sampled_tokens
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}
