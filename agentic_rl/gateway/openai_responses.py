"""OpenAI's /v1/responses, which Codex and the Agents SDK call. The client keeps the history."""

import itertools
import time
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import field_validator

from agentic_rl.agents.call_options import CallOptions
from agentic_rl.gateway.api import Answer, ApiError, Call, Event, Events, Request, hints
from agentic_rl.gateway.fields import BY_TYPE, Fields, Json
from agentic_rl.gateway.offer import Offer
from agentic_rl.gateway.openai_shared import Alternatives, Format, Mode, logprob_entries
from agentic_rl.gateway.response_items import Item, MoreTools
from agentic_rl.gateway.response_tools import AnyTool, Offered, full_name

_LOGPROBS = "message.output_text.logprobs"
_DROPS_THOUGHTS = ("clear_thinking", "drop_thinking", "truncate_history_thinking")


class _Named(Fields):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class _AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[_Named]


class _Output(Fields):
    format: Format | None = None
    verbosity: str | None = None


class _Reasoning(Fields):
    INERT = "summary generate_summary"  # the whole thought is returned
    REFUSED = {"mode": "standard", "experimental": None}

    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None

    def hints(self) -> Json:
        """Templates have several names for whether the thoughts of earlier turns are shown."""
        keeps = {"all_turns": True, "current_turn": False}.get(self.context or "auto")
        drops = dict.fromkeys(_DROPS_THOUGHTS, None if keeps is None else not keeps)
        return hints(reasoning_effort=self.effort, preserve_thinking=keeps, **drops)


class _CacheOptions(Fields):
    INERT = "mode ttl comparison_response_id"
    REFUSED = {"prewarm": False}


class Response(Request):
    # `max_tool_calls` limits only the tools that a provider runs.
    INERT = """
        store safety_identifier prompt_cache_key prompt_cache_retention stream_options
        storage_routing access_programs client_metadata max_tool_calls
    """
    REFUSED = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "context_management")),
        **dict.fromkeys(("moderation", "image", "background_options", "personality")),
        "background": False,
        "truncation": "disabled",
    }

    input: list[Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[AnyTool] | None = None
    tool_choice: Mode | Annotated[_Named | _AllowedTools, BY_TYPE] | None = None
    parallel_tool_calls: bool | None = None
    text: _Output | None = None
    reasoning: _Reasoning | None = None
    include: list[str] | None = None
    top_logprobs: Alternatives | None = None
    prompt_cache_options: _CacheOptions | None = None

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
        text, reasoning = self.text or _Output(), self.reasoning or _Reasoning()
        has_logprobs = self.top_logprobs or _LOGPROBS in (self.include or ())
        options = CallOptions(
            one_call=self.parallel_tool_calls is False or isinstance(self.tool_choice, _Named),
            hints=reasoning.hints() | hints(verbosity=text.verbosity),
            logprobs=(self.top_logprobs or 0) if has_logprobs else None,
        )
        sampling = self._sampling(self.max_output_tokens)
        schema = text.format.as_schema() if text.format else None
        return Call(messages, sampling, offer=self._offer(), schema=schema, options=options)

    def response(self, answer: Answer) -> Json:
        [choice] = answer.choices
        items = [_thought(choice.reasoning)] if choice.reasoning else []
        if choice.text or not choice.calls:
            items.append(_message(choice.text, logprob_entries(choice.tokens)))
        items += self.calls(answer)
        return self.finished(answer, [_done(item, answer.id, n) for n, item in enumerate(items)])

    def events(self, id: str) -> Events:
        return _Events(self, id)

    def calls(self, answer: Answer) -> list[Json]:
        return [self._offered[call.name].item(call) for call in answer.choices[0].calls]

    def begun(self, id: str) -> Json:
        """Without the tools, as every keep-alive repeats it."""
        return {
            "id": id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": "in_progress",
            "output": [],
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "tool_choice": self.model_dump(include={"tool_choice"})["tool_choice"] or "auto",
            "tools": [],
        }

    def finished(self, answer: Answer, output: list[Json]) -> Json:
        """A cut-off reply is called complete: the Agents SDK raises on any other, ungraded."""
        is_cut = answer.choices[0].ending == "length"
        return self.begun(answer.id) | {
            "status": "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": output,
            "tools": [tool.model_dump(exclude_unset=True) for tool in self.tools or ()],
            "usage": _usage(answer),
        }

    @cached_property
    def _offered(self) -> dict[str, Offered]:
        """By the name that the model knows."""
        added = (tool for item in self.input if isinstance(item, MoreTools) for tool in item.tools)
        found: dict[str, Offered] = {}
        for offered in (each for tool in (*(self.tools or ()), *added) for each in tool.offered()):
            if found.get(offered.tool.name, offered)[1:] != offered[1:]:
                raise ValueError(f"two of the tools would have the name {offered.tool.name}")
            found[offered.tool.name] = offered
        return found

    def _offer(self) -> Offer:
        tools, choice = [offered.tool for offered in self._offered.values()], self.tool_choice
        if choice is None or isinstance(choice, str):
            return Offer.of(tools, choice or "auto")
        mode, named = (
            ("required", [choice]) if isinstance(choice, _Named) else (choice.mode, choice.tools)
        )
        return Offer.of(tools, mode, [full_name(each.namespace, each.name) for each in named])


class _Events(Events):
    def __init__(self, request: Response, id: str) -> None:
        self._request, self._id, self._numbers = request, id, itertools.count()
        self._output: list[Json] = []  # the items that are done
        self._open: Json | None = None  # the next one, without its text
        self._pieces: list[str] = []

    def begin(self, prompt_tokens: int) -> Iterator[Event]:
        yield self._event("created", response=self._request.begun(self._id))
        yield from self.keep_alive()

    def keep_alive(self) -> Iterator[Event]:
        yield self._event("in_progress", response=self._request.begun(self._id))

    def more(self, choice: int, reasoning: str, text: str) -> Iterator[Event]:
        yield from self._add(_thought(""), reasoning) if reasoning else ()
        yield from self._add(_message("", []), text) if text else ()

    def end(self, rest: Answer) -> Iterator[Event]:
        [choice] = rest.choices
        yield from self.more(0, choice.reasoning, choice.text)
        if not choice.calls and not (self._open and self._open["type"] == "message"):
            yield from self._add(_message("", []), "")
        yield from self._close(logprob_entries(choice.tokens))
        for item in self._request.calls(rest):
            yield from self._call(item)
        yield self._event("completed", response=self._request.finished(rest, self._output))

    def failure(self, error: ApiError) -> Iterator[Event]:
        """Codex reads the first, and the SDK raises on the second."""
        cause = {"code": error.code or "server_error", "message": str(error)}
        failed = self._request.begun(self._id) | {"status": "failed", "error": cause}
        yield self._event("failed", response=failed)
        numbered = {"type": "error", "sequence_number": next(self._numbers)}
        yield "error", numbered | cause | self._request.error(error)

    def _add(self, empty: Json, text: str) -> Iterator[Event]:
        [part] = empty["content"]
        if self._open != empty:
            yield from self._close([])
            self._open = empty
            yield self._added(empty | {"content": []})
            yield self._of_item("content_part.added", content_index=0, part=part)
        self._pieces.append(text)
        yield self._of_item(f"{part['type']}.delta", content_index=0, delta=text, logprobs=[])

    def _close(self, logprobs: list[Json]) -> Iterator[Event]:
        if not self._open:
            return
        text = "".join(self._pieces)
        item = _message(text, logprobs) if self._open["type"] == "message" else _thought(text)
        [part], self._open, self._pieces = item["content"], None, []
        scored = part.get("logprobs", [])
        yield self._of_item(f"{part['type']}.done", content_index=0, text=text, logprobs=scored)
        yield self._of_item("content_part.done", content_index=0, part=part)
        yield self._finish(item)

    def _call(self, item: Json) -> Iterator[Event]:
        key = {"function_call": "arguments", "custom_tool_call": "input"}.get(item["type"])
        yield self._added(item | {key: ""} if key else item)
        if key:
            yield self._of_item(f"{item['type']}_{key}.delta", delta=item[key])
            yield self._of_item(f"{item['type']}_{key}.done", name=item["name"], **{key: item[key]})
        yield self._finish(item)

    def _added(self, item: Json) -> Event:
        begun = _done(item, self._id, len(self._output)) | {"status": "in_progress"}
        return self._of_item("output_item.added", item=begun)

    def _finish(self, item: Json) -> Event:
        item = _done(item, self._id, len(self._output))
        event = self._of_item("output_item.done", item=item)
        self._output.append(item)
        return event

    def _of_item(self, kind: str, /, **data: Any) -> Event:
        index = len(self._output)
        return self._event(kind, output_index=index, item_id=f"{self._id}-{index}", **data)

    def _event(self, kind: str, /, **data: Any) -> Event:
        kind = f"response.{kind}"
        return kind, {"type": kind, "sequence_number": next(self._numbers), **data}


def _thought(text: str) -> Json:
    part = {"type": "reasoning_text", "text": text}
    return {"type": "reasoning", "summary": [], "content": [part]}


def _message(text: str, logprobs: list[Json]) -> Json:
    part = {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
    return {"type": "message", "role": "assistant", "content": [part]}


def _done(item: Json, response_id: str, index: int) -> Json:
    return item | {"id": f"{response_id}-{index}", "status": "completed"}


def _usage(answer: Answer) -> Json:
    return {
        "input_tokens": answer.prompt_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": answer.sampled_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": answer.prompt_tokens + answer.sampled_tokens,
    }
