"""Anthropic's /v1/messages."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from agentic_rl.agents.call_options import CallOptions
from agentic_rl.agents.messages import joined
from agentic_rl.core.episode import Message
from agentic_rl.core.tool_call import ToolCall
from agentic_rl.gateway.api import Answer, ApiError, Call, Choice, Event, Events, Request, hints
from agentic_rl.gateway.content import Content, Image, Text, as_content
from agentic_rl.gateway.fields import BY_TYPE, Fields, Json, Stops, typed
from agentic_rl.gateway.offer import Offer, Tool

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERRORS = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
}


class _Tool(Fields):
    INERT = "cache_control defer_loading eager_input_streaming"
    REFUSED = {"allowed_callers": ["direct"]}

    type: Literal["custom"]
    name: str
    description: str | None = None
    input_schema: Json
    input_examples: list[Json] | None = None
    strict: bool | None = None

    def tool(self) -> Tool:
        examples = (json.dumps(each, ensure_ascii=False) for each in self.input_examples or ())
        lines = [self.description, *(f"Example input: {example}" for example in examples)]
        return Tool(self.name, "\n".join(filter(None, lines)), self.input_schema, self.strict)


class _ToolChoice(Fields):
    type: Literal["auto", "none", "any", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def offer(self, tools: list[Tool]) -> Offer:
        mode = "required" if self.type in ("any", "tool") else self.type
        return Offer.of(tools, mode, [self.name] if self.type == "tool" else None)


class _Format(Fields):
    type: Literal["json_schema"]
    given: Json = Field(alias="schema")


class _OutputConfig(Fields):
    REFUSED = {"task_budget": None}

    format: _Format | None = None
    effort: str | None = None


class _ThinkingConfig(Fields):
    INERT = "display block_binding"  # the whole thought is returned, and any is taken back

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None

    @property
    def is_on(self) -> bool | None:
        return None if self.type == "adaptive" else self.type == "enabled"


class _KeepAll(Fields):
    type: Literal["all"]


class _Edit(Fields):
    """The one edit that leaves the history as it is."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | _KeepAll


class _ContextManagement(Fields):
    edits: list[_Edit] = []


class _Thought(Fields):
    INERT = "signature cache_control"

    type: Literal["thinking"]
    thinking: str


class _Use(Fields):
    INERT = "cache_control"
    REFUSED = {"caller": {"type": "direct"}, "toolset_name": None}

    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = {}


class _Result(Fields):
    INERT = "cache_control"
    REFUSED = {"status": "completed", "toolset_name": None}

    type: Literal["tool_result"]
    tool_use_id: str
    content: Content = ""
    is_error: bool | None = None

    def plain(self) -> Message:
        """Templates have no flag for an error, so the text says it."""
        is_unsaid = self.is_error and not str(self.content).lower().startswith("error")
        content = joined(["Error:", self.content]) if is_unsaid else self.content
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: list[Annotated[Text | Image | _Thought | _Use | _Result, BY_TYPE]]

    @field_validator("content", mode="before")
    @classmethod
    def _as_blocks(cls, value: Any) -> Any:
        return [{"type": "text", "text": value}] if isinstance(value, str) else value

    def plain(self) -> Iterator[Message]:
        blocks = self.content
        yield from (results := [block.plain() for block in blocks if isinstance(block, _Result)])
        parts = [block for block in blocks if isinstance(block, Text | Image)]
        calls = [ToolCall(b.id, b.name, b.input).as_json() for b in blocks if isinstance(b, _Use)]
        thought = "\n".join(block.thinking for block in blocks if isinstance(block, _Thought))
        if parts or thought or calls or not results:
            message: Message = {"role": self.role, "content": as_content(parts)}
            yield message | {"reasoning_content": thought, "tool_calls": calls}


class Messages(Request):
    INERT = """
        cache_control diagnostics inference_geo speed user_profile_id workspace_id betas
        billing_policy server_timeout_minutes fallback_credit_token
    """
    REFUSED = dict.fromkeys(
        ("container", "mcp_servers", "thread", "compaction", "resumption", "fallbacks")
    )

    messages: list[_Message] = Field(min_length=1)
    system: Content = ""
    max_tokens: int | None = None
    stop_sequences: Stops = ()
    tools: list[Annotated[_Tool, typed("custom")]] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # its name in the beta
    context_management: _ContextManagement | None = None

    def call(self) -> Call:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        messages += (plain for message in self.messages for plain in message.plain())
        choice, thinking = self.tool_choice or _ToolChoice(type="auto"), self.thinking
        output, budget = self.output_config or _OutputConfig(), thinking and thinking.budget_tokens
        options = CallOptions(
            one_call=bool(choice.disable_parallel_tool_use),
            thinks=thinking.is_on if thinking else None,
            hints=hints(reasoning_effort=output.effort, thinking_budget=budget),
        )
        offer = choice.offer([tool.tool() for tool in self.tools or ()])
        form = output.format or self.output_format
        schema = form.given if form else None
        sampling, stop = self._sampling(self.max_tokens), self.stop_sequences
        return Call(messages, sampling, stop, offer, schema=schema, options=options)

    def response(self, answer: Answer) -> Json:
        [choice] = answer.choices
        text = [{"type": "text", "text": choice.text}] if choice.text or not choice.calls else []
        # Clients drop a thought that has no signature, and it is theirs to send back.
        thought = {"type": "thinking", "thinking": choice.reasoning, "signature": answer.id}
        content = [*([thought] if choice.reasoning else []), *text, *map(_use, choice.calls)]
        begun = _begun(answer.id, self.model, answer.prompt_tokens)
        return begun | {"content": content, "usage": _usage(answer)} | _ending(choice)

    def events(self, id: str) -> Events:
        return _Events(id, self.model)

    @staticmethod
    def error(error: ApiError) -> Json:
        # Clients know a full context by these words.
        preamble = "prompt is too long: " if error.code == "context_length_exceeded" else ""
        kind = _ERRORS.get(error.status, "api_error")
        return {"type": "error", "error": {"type": kind, "message": f"{preamble}{error}"}}


class _Events(Events):
    def __init__(self, id: str, model: str) -> None:
        self._id, self._model = id, model
        self._index, self._open = -1, ""  # of the latest block, and its type until it stops

    def begin(self, prompt_tokens: int) -> Iterator[Event]:
        yield _event("message_start", message=_begun(self._id, self._model, prompt_tokens))

    def keep_alive(self) -> Iterator[Event]:
        yield _event("ping")

    def more(self, choice: int, reasoning: str, text: str) -> Iterator[Event]:
        for kind, piece in (("thinking", reasoning), ("text", text)):
            if piece and self._open != kind:
                signature = {"signature": ""} if kind == "thinking" else {}
                yield from self._start({"type": kind, kind: ""} | signature)
            if piece:
                yield self._delta(kind, **{kind: piece})

    def end(self, rest: Answer) -> Iterator[Event]:
        [choice] = rest.choices
        yield from self.more(0, choice.reasoning, choice.text)
        if not choice.calls and self._open != "text":
            yield from self._start({"type": "text", "text": ""})
        for call in choice.calls:
            yield from self._start(_use(call) | {"input": {}})
            yield self._delta("input_json", partial_json=call.as_json()["function"]["arguments"])
        yield from self._stop()
        yield _event("message_delta", delta=_ending(choice), usage=_usage(rest))
        yield _event("message_stop")

    def failure(self, error: ApiError) -> Iterator[Event]:
        yield "error", Messages.error(error)

    def _start(self, block: Json) -> Iterator[Event]:
        yield from self._stop()
        self._index, self._open = self._index + 1, block["type"]
        yield _event("content_block_start", index=self._index, content_block=block)

    def _stop(self) -> Iterator[Event]:
        if self._open == "thinking":
            yield self._delta("signature", signature=self._id)
        if self._open:
            yield _event("content_block_stop", index=self._index)

    def _delta(self, kind: str, **data: str) -> Event:
        delta = {"type": f"{kind}_delta", **data}
        return _event("content_block_delta", index=self._index, delta=delta)


def _begun(id: str, model: str, prompt_tokens: int) -> Json:
    names = {"id": id, "type": "message", "role": "assistant", "model": model}
    usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
    return names | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}


def _use(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}


def _ending(choice: Choice) -> Json:
    reason = "stop_sequence" if choice.stop else _STOP_REASONS[choice.ending]
    return {"stop_reason": reason, "stop_sequence": choice.stop}


def _usage(answer: Answer) -> Json:
    return {"input_tokens": answer.prompt_tokens, "output_tokens": answer.sampled_tokens}


def _event(name: str, **data: Any) -> Event:
    return name, {"type": name, **data}
