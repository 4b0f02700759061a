"""The input of /v1/responses, as messages."""

import json
from typing import Annotated, Any, Literal

from agentic_rl.core.episode import Message
from agentic_rl.core.tool_call import ToolCall
from agentic_rl.gateway.content import Content
from agentic_rl.gateway.fields import BY_TYPE, Fields, typed
from agentic_rl.gateway.response_tools import INPUT, TOOL_SEARCH, AnyTool, full_name


class _Item(Fields):
    INERT = "id status"
    REFUSED = {"async": False, "caller": {"type": "direct"}}


class _Message(_Item):
    INERT = "phase"

    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Content = ""

    def add_to(self, messages: list[Message]) -> None:
        last = messages[-1] if messages else {}
        has_only_thought = last.get("reasoning_content") and not (
            last["content"] or "tool_calls" in last
        )
        if self.role == "assistant" and has_only_thought:
            last["content"] = self.content
        else:
            messages.append({"role": self.role, "content": self.content})


class _Said(Fields):
    INERT = "type"

    text: str


class _Reasoning(_Item):
    INERT = "encrypted_content"  # only another provider's can have any

    type: Literal["reasoning"]
    content: list[_Said] | None = None
    summary: list[_Said] = []  # where some clients put it

    def add_to(self, messages: list[Message]) -> None:
        if thought := "\n".join(part.text for part in self.content or self.summary):
            messages.append({"role": "assistant", "content": "", "reasoning_content": thought})


class _Call(_Item):
    INERT = "parsed_arguments execution"

    type: Literal["function_call", "custom_tool_call", "tool_search_call"]
    call_id: str | None = None
    name: str = TOOL_SEARCH
    namespace: str | None = None
    arguments: Any = ""
    input: str = ""

    def add_to(self, messages: list[Message]) -> None:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        arguments = {INPUT: self.input} if self.type == "custom_tool_call" else self.arguments
        call = ToolCall.parse(self.call_id or "", full_name(self.namespace, self.name), arguments)
        messages[-1].setdefault("tool_calls", []).append(call.as_json())


class _Output(_Item):
    INERT = "name namespace"  # `call_id` says as much

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: Content = ""

    def add_to(self, messages: list[Message]) -> None:
        messages.append(_result(self.call_id, self.output))


class MoreTools(_Item):
    """Its tools join the request's."""

    INERT = "role execution"

    type: Literal["tool_search_output", "additional_tools"]
    call_id: str | None = None
    tools: list[AnyTool]

    def add_to(self, messages: list[Message]) -> None:
        if self.type == "tool_search_output":
            names = [offered.tool.name for tool in self.tools for offered in tool.offered()]
            messages.append(_result(self.call_id, json.dumps({"tools": names}, ensure_ascii=False)))


def _result(call_id: str | None, content: Any) -> Message:
    return {"role": "tool", "tool_call_id": call_id or "", "content": content}


Item = Annotated[_Message | _Reasoning | _Call | _Output | MoreTools, BY_TYPE, typed("message")]
