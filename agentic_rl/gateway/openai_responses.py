"""OpenAI's /v1/responses, which its Agents SDK calls. The client keeps the history."""

import time
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, field_validator

from agentic_rl.core.episode import Message
from agentic_rl.core.tool_call import ToolCall
from agentic_rl.gateway.api import Answer, Call, Content, Event, Json, Request
from agentic_rl.gateway.openai_completions import Format, Function


class _Tool(Function):
    type: Literal["function"]


class _Output(BaseModel):
    format: Format | None = None


class _Said(BaseModel):
    text: str


class _Reasoning(BaseModel):
    type: Literal["reasoning"]
    content: list[_Said] | None = None
    summary: list[_Said] = []  # where some clients put it

    def add_to(self, messages: list[Message]) -> None:
        if thought := "\n".join(part.text for part in self.content or self.summary):
            messages.append({"role": "assistant", "content": "", "reasoning_content": thought})


class _Item(BaseModel):
    type: Literal["message", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Content = ""
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: Content = ""

    def add_to(self, messages: list[Message]) -> None:
        last = messages[-1] if messages else {}
        awaits_answer = last.get("reasoning_content") and not (
            last["content"] or "tool_calls" in last
        )
        if self.type == "message" and self.role == "assistant" and awaits_answer:
            last["content"] = self.content
        elif self.type == "message":
            messages.append({"role": self.role, "content": self.content})
        elif self.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": self.call_id, "content": self.output})
        else:
            if last.get("role") != "assistant":
                messages.append({"role": "assistant", "content": ""})
            call = ToolCall.parse(self.call_id, self.name, self.arguments)
            messages[-1].setdefault("tool_calls", []).append(call.as_json())


class Response(Request):
    input: list[_Item | _Reasoning]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    text: _Output | None = None
    previous_response_id: None = None
    conversation: None = None
    prompt: None = None
    background: Literal[False] | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, value: Any) -> Any:
        return [{"content": value}] if isinstance(value, str) else value

    def call(self) -> Call:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            item.add_to(messages)
        if not messages:
            raise ValueError("the input is empty")
        if messages[-1]["role"] == "assistant":
            raise ValueError("the input must not end with the assistant's; use the field prefill")
        tools = [tool.as_schema() for tool in self.tools or () if self.tool_choice != "none"]
        schema = self.text.format.as_schema() if self.text and self.text.format else None
        return Call(messages, self._sampling(self.max_output_tokens), tools=tools, schema=schema)

    def response(self, answer: Answer) -> Json:
        """A cut-off reply is called complete: the Agents SDK raises on any other, ungraded."""
        is_cut = answer.choices[0].ending == "length"
        return {
            "id": answer.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": _output(answer),
            "parallel_tool_calls": True,
            "tool_choice": self.tool_choice or "auto",
            "tools": [tool.model_dump() for tool in self.tools or ()],
            "usage": _usage(answer),
        }

    def events(self, answer: Answer) -> Iterator[Event]:
        response = self.response(answer)
        begun: Json = response | {"status": "in_progress", "output": [], "usage": None}
        steps = [("created", {"response": begun}), ("in_progress", {"response": begun})]
        for index, item in enumerate(response["output"]):
            place = {"output_index": index, "item_id": item["id"]}
            steps += ((name, place | data) for name, data in _item_events(item))
        for number, (name, data) in enumerate([*steps, ("completed", {"response": response})]):
            kind = f"response.{name}"
            yield kind, {"type": kind, "sequence_number": number, **data}


def _output(answer: Answer) -> list[Json]:
    [choice] = answer.choices
    items: list[Json] = []
    if choice.reasoning:
        thought = {"type": "reasoning_text", "text": choice.reasoning}
        items.append({"type": "reasoning", "summary": [], "content": [thought]})
    if choice.text or not choice.calls:
        part = {"type": "output_text", "text": choice.text, "annotations": []}
        items.append({"type": "message", "role": "assistant", "content": [part]})
    for call in choice.calls:
        items.append({"type": "function_call", "call_id": call.id, **call.as_json()["function"]})
    return [
        item | {"id": f"{answer.id}-{index}", "status": "completed"}
        for index, item in enumerate(items)
    ]


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    empty: Json = {"content": []} if "content" in item else {"arguments": ""}
    yield "output_item.added", {"item": item | empty | {"status": "in_progress"}}
    if "content" in item:
        [part] = item["content"]
        place: Json = {"content_index": 0}
        logprobs: Json = {"logprobs": []} if item["type"] == "message" else {}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", place | {"delta": part["text"]} | logprobs
        yield f"{part['type']}.done", place | {"text": part["text"]} | logprobs
        yield "content_part.done", place | {"part": part}
    else:
        yield "function_call_arguments.delta", {"delta": item["arguments"]}
        yield "function_call_arguments.done", {"name": item["name"], "arguments": item["arguments"]}
    yield "output_item.done", {"item": item}


def _usage(answer: Answer) -> Json:
    return {
        "input_tokens": answer.prompt_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": answer.sampled_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": answer.prompt_tokens + answer.sampled_tokens,
    }
