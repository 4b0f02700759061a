"""Anthropic's /v1/messages."""

import json
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, Field, field_validator

from agentic_rl.core.episode import Message
from agentic_rl.core.tool_call import ToolCall, tool_schema
from agentic_rl.gateway.api import (
    Answer,
    ApiError,
    Call,
    Content,
    Event,
    Json,
    Request,
    Stops,
    as_content,
)

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERRORS = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
}


class _Tool(BaseModel):
    name: str
    description: str | None = None
    input_schema: Json


class _ToolChoice(BaseModel):
    type: Literal["auto", "none"]


class _Format(BaseModel):
    type: Literal["json_schema"]
    given: Json = Field(alias="schema")


class _OutputConfig(BaseModel):
    format: _Format | None = None


class _Block(BaseModel):
    type: Literal["text", "thinking", "tool_use", "tool_result", "image"]
    source: Json | None = None
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: Content = ""


class _Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: list[_Block]

    @field_validator("content", mode="before")
    @classmethod
    def _as_blocks(cls, value: Any) -> Any:
        return [{"type": "text", "text": value}] if isinstance(value, str) else value

    def plain(self) -> Iterator[Message]:
        shown = (block for block in self.content if block.type in ("text", "image"))
        parts = [block.model_dump(include={"type", "text", "source"}) for block in shown]
        uses = [block for block in self.content if block.type == "tool_use"]
        results = [block for block in self.content if block.type == "tool_result"]
        for result in results:
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": result.content}
        calls = [ToolCall(use.id, use.name, use.input).as_json() for use in uses]
        thought = "\n".join(block.thinking for block in self.content if block.type == "thinking")
        if parts or thought or calls or not results:
            message: Message = {"role": self.role, "content": as_content(parts)}
            yield message | {"reasoning_content": thought, "tool_calls": calls}


class Messages(Request):
    messages: list[_Message] = Field(min_length=1)
    system: Content = ""
    max_tokens: int | None = None
    stop_sequences: Stops = ()
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # its name in the beta

    def call(self) -> Call:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        messages += (plain for message in self.messages for plain in message.plain())
        offered = [] if self.tool_choice and self.tool_choice.type == "none" else self.tools or []
        tools = [tool_schema(t.name, t.description or "", t.input_schema) for t in offered]
        format = (self.output_config.format if self.output_config else None) or self.output_format
        sampling, schema = self._sampling(self.max_tokens), format.given if format else None
        return Call(messages, sampling, self.stop_sequences, tools, schema=schema)

    def response(self, answer: Answer) -> Json:
        [choice] = answer.choices
        text = [{"type": "text", "text": choice.text}] if choice.text or not choice.calls else []
        # Clients drop a thought that has no signature, and it is theirs to send back.
        thought = {"type": "thinking", "thinking": choice.reasoning, "signature": answer.id}
        uses = [
            {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
            for call in choice.calls
        ]
        return {
            "id": answer.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [*([thought] if choice.reasoning else []), *text, *uses],
            "stop_reason": "stop_sequence" if choice.stop else _STOP_REASONS[choice.ending],
            "stop_sequence": choice.stop,
            "usage": {"input_tokens": answer.prompt_tokens, "output_tokens": answer.sampled_tokens},
        }

    def events(self, answer: Answer) -> Iterator[Event]:
        message = self.response(answer)
        ending = {key: message[key] for key in ("stop_reason", "stop_sequence")}
        unspent = {"usage": message["usage"] | {"output_tokens": 0}, "content": []}
        yield _event("message_start", message=message | dict.fromkeys(ending) | unspent)
        for index, block in enumerate(message["content"]):
            empty, *deltas = _streamed(block)
            yield _event("content_block_start", index=index, content_block=block | empty)
            yield from (_event("content_block_delta", index=index, delta=each) for each in deltas)
            yield _event("content_block_stop", index=index)
        yield _event("message_delta", delta=ending, usage=message["usage"])
        yield _event("message_stop")

    @staticmethod
    def error(error: ApiError) -> Json:
        # Clients know a full context by these words.
        preamble = "prompt is too long: " if error.code == "context_length_exceeded" else ""
        kind = _ERRORS.get(error.status, "api_error")
        return {"type": "error", "error": {"type": kind, "message": f"{preamble}{error}"}}


def _streamed(block: Json) -> tuple[Json, ...]:
    """The block's fields as it starts, and then the deltas that fill them."""
    if block["type"] == "thinking":
        keys = ("thinking", "signature")
        return dict.fromkeys(keys, ""), *({"type": f"{k}_delta", k: block[k]} for k in keys)
    if block["type"] == "text":
        return {"text": ""}, {"type": "text_delta", "text": block["text"]}
    return {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}


def _event(name: str, **data: Any) -> Event:
    return name, {"type": name, **data}
