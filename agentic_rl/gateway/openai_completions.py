"""OpenAI's /v1/chat/completions and /v1/completions, with vLLM's further fields."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from agentic_rl.agents.call_options import CallOptions
from agentic_rl.agents.dialogue import Reply
from agentic_rl.agents.lark import literally
from agentic_rl.agents.schemas import ANY_OBJECT
from agentic_rl.core.episode import Message
from agentic_rl.core.tool_call import ToolCall
from agentic_rl.gateway.api import (
    Answer,
    ApiError,
    Call,
    Choice,
    Event,
    Events,
    Request,
    hints,
)
from agentic_rl.gateway.content import Content
from agentic_rl.gateway.fields import BY_TYPE, Fields, Json, Stops
from agentic_rl.gateway.offer import Offer
from agentic_rl.gateway.openai_shared import (
    Alternatives,
    Format,
    Function,
    Mode,
    logprob_entries,
    text_of,
)

_MAX_CHOICES = 128
_SchemaOrText = Annotated[
    Json, BeforeValidator(lambda s: json.loads(s) if isinstance(s, str) else s)
]
_Words = Annotated[list[str], Field(min_length=1)]


class _Tool(Fields):
    INERT = "cache_control"

    type: Literal["function"]
    function: Function


class _Allowed(Fields):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _AllowedTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


class _Called(Fields):
    INERT = "parsed_arguments"

    name: str
    arguments: str


class _ToolCall(Fields):
    INERT = "index cache_control provider_specific_fields"

    type: Literal["function", None] = None
    id: str
    function: _Called


class _Message(Fields):
    """Its other keys, such as `reasoning_content`, are for `normalised` to keep or to refuse."""

    IS_OPEN = True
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


class _StreamOptions(Fields):
    INERT = "include_obfuscation"
    REFUSED = {"continuous_usage_stats": False}

    include_usage: bool | None = False


class _Thinking(Fields):
    type: Literal["enabled", "disabled"]


class _Structured(Fields):
    INERT = "disable_any_whitespace"  # it has no free blanks anyway
    REFUSED = {
        **dict.fromkeys(("grammar", "structural_tag", "whitespace_pattern")),
        "disable_additional_properties": False,
    }

    given: _SchemaOrText | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: _Words | None = None


class _Completion(Request):
    OBJECT: ClassVar[str]
    CHUNK: ClassVar[str]
    REFUSED = {
        **dict.fromkeys(("echo", "use_beam_search", "ignore_eos", "return_token_ids"), False),
        **dict.fromkeys(("include_stop_str_in_output", "return_tokens_as_token_ids"), False),
        **dict.fromkeys(("logit_bias", "allowed_token_ids", "bad_words", "prompt_logprobs")),
        **dict.fromkeys(("truncate_prompt_tokens", "truncation_side", "thinking_token_budget")),
        **dict.fromkeys(("kv_transfer_params", "vllm_xargs", "repetition_detection")),
        "skip_special_tokens": False,  # a reply is decoded as the model wrote it
        "length_penalty": 1,
        "best_of": 1,
    }
    INERT = "spaces_between_special_tokens"

    max_tokens: int | None = None
    n: int | None = Field(None, ge=1, le=_MAX_CHOICES)
    stop: Stops = ()
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stream_options: _StreamOptions | None = None

    def body(self, id: str, choices: list[Json]) -> Json:
        names = {"id": id, "object": self.OBJECT, "model": self.model}
        return names | {"created": int(time.time()), "choices": choices}

    def _call(self, prompt: list[Message] | str, limit: int | None) -> Call:
        penalties = self.model_dump(include={"presence_penalty", "frequency_penalty"})
        return Call(prompt, self._sampling(limit, **penalties), self.stop, count=self.n or 1)


class ChatCompletion(_Completion):
    OBJECT, CHUNK = "chat.completion", "chat.completion.chunk"
    INERT = """
        store safety_identifier prediction prompt_cache_key prompt_cache_options
        prompt_cache_retention
    """
    REFUSED = {
        **dict.fromkeys(("audio", "functions", "function_call", "moderation", "documents")),
        **dict.fromkeys(("chat_template", "media_io_kwargs", "mm_processor_kwargs")),
        **dict.fromkeys(("add_special_tokens", "return_prompt_text"), False),
        "guided_grammar": None,
        "include_reasoning": True,
        "modalities": ["text"],
    }

    messages: list[_Message] = Field(min_length=1)
    max_completion_tokens: int | None = None
    tools: list[_Tool] | None = None
    tool_choice: Mode | Annotated[_Tool | _AllowedTools, BY_TYPE] | None = None
    parallel_tool_calls: bool | None = None
    response_format: Format | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None
    web_search_options: None = None  # even an empty object asks for a search
    thinking: _Thinking | None = None  # DeepSeek's and GLM's; the rest are vLLM's
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    structured_outputs: _Structured | None = None
    guided_json: _SchemaOrText | None = None
    guided_regex: str | None = None
    guided_choice: _Words | None = None

    def call(self) -> Call:
        last = self.messages[-1]
        asks_for_prefill = self.continue_final_message or (last.model_extra or {}).get("prefix")
        if (last.role == "assistant") != bool(asks_for_prefill):
            raise ValueError(
                "a last message of the assistant's is a prefill, and needs continue_final_message: "
                "true; no other message can be continued"
            )
        if self.add_generation_prompt is False and not asks_for_prefill:
            raise ValueError("add_generation_prompt can be false only with continue_final_message")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs: true")
        limit = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        form, thinking = self._form(), self.thinking
        options = CallOptions(
            one_call=self.parallel_tool_calls is False,
            pattern=form if isinstance(form, str) else None,
            thinks=thinking.type == "enabled" if thinking else None,
            hints=hints(reasoning_effort=self.reasoning_effort, verbosity=self.verbosity),
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )
        if isinstance(self.tool_choice, _Tool):
            options = replace(options, one_call=True)
        call = self._call([message.plain() for message in self.messages], limit)
        schema = form if isinstance(form, dict) else None
        return replace(call, offer=self._offer(), schema=schema, options=options)

    def response(self, answer: Answer) -> Json:
        choices = [
            _entry(index, choice.ending, message=_message(choice), logprobs=_logprobs(choice))
            for index, choice in enumerate(answer.choices)
        ]
        return self.body(answer.id, choices) | {"usage": _usage(answer)}

    def events(self, id: str) -> Events:
        return _ChatChunks(self, id)

    def _offer(self) -> Offer:
        tools, choice = [t.function.tool() for t in self.tools or ()], self.tool_choice
        if isinstance(choice, _Tool):
            return Offer.of(tools, "required", [choice.function.name])
        if isinstance(choice, _AllowedTools):
            allowed = choice.allowed_tools
            return Offer.of(tools, allowed.mode, [tool.function.name for tool in allowed.tools])
        return Offer.of(tools, choice or "auto")

    def _form(self) -> Json | str | None:
        """The schema or the regular expression that the answer must fit."""
        more = self.structured_outputs or _Structured.model_construct()
        choices = (words for words in (more.choice, self.guided_choice) if words)
        forms = [
            self.response_format.as_schema() if self.response_format else None,
            ANY_OBJECT if more.json_object else None,
            *(more.given, self.guided_json, more.regex, self.guided_regex),
            *("|".join(map(literally, words)) for words in choices),
        ]
        if len(given := [form for form in forms if form is not None]) > 1:
            raise ValueError("give only one of response_format, structured_outputs and guided_*")
        return given[0] if given else None


class TextCompletion(_Completion):
    OBJECT = CHUNK = "text_completion"
    REFUSED = {
        **dict.fromkeys(("suffix", "prompt_embeds", "structured_outputs")),
        "add_special_tokens": True,
        "response_format": {"type": "text"},
    }

    prompt: str | tuple[str]
    logprobs: Alternatives | Literal[False] | None = None

    def call(self) -> Call:
        if not (prompt := "".join(self.prompt)):
            raise ValueError("the prompt is empty")
        if self.chat_template_kwargs or self.enable_thinking is not None:
            raise ValueError("chat_template_kwargs and enable_thinking need messages")
        options = CallOptions(logprobs=None if self.logprobs is False else self.logprobs)
        return replace(self._call(prompt, self.max_tokens), options=options)

    def response(self, answer: Answer) -> Json:
        return self.body(answer.id, _texts(answer)) | {"usage": _usage(answer)}

    def events(self, id: str) -> Events:
        return _TextChunks(self, id)


@dataclass
class _Chunks(Events):
    request: _Completion
    id: str

    def keep_alive(self) -> Iterator[Event]:
        return self.more(0, "", "")

    def failure(self, error: ApiError) -> Iterator[Event]:
        yield None, self.request.error(error)

    def _chunk(self, choices: list[Json], **more: Any) -> Event:
        return None, self.request.body(self.id, choices) | {"object": self.request.CHUNK} | more

    def _ending(self, answer: Answer) -> Iterator[Event]:
        if self.request.stream_options and self.request.stream_options.include_usage:
            yield self._chunk([], usage=_usage(answer))
        yield None, "[DONE]"


class _TextChunks(_Chunks):
    def more(self, choice: int, reasoning: str, text: str) -> Iterator[Event]:
        yield self._chunk([_entry(choice, None, text=text)])

    def end(self, rest: Answer) -> Iterator[Event]:
        yield from (self._chunk([entry]) for entry in _texts(rest))
        yield from self._ending(rest)


@dataclass
class _ChatChunks(_Chunks):
    begun: set[int] = field(default_factory=set)  # the choices whose role was sent

    def more(self, choice: int, reasoning: str, text: str) -> Iterator[Event]:
        yield self._delta(choice, hints(reasoning_content=reasoning or None, content=text or None))

    def end(self, rest: Answer) -> Iterator[Event]:
        for index, choice in enumerate(rest.choices):
            delta = {key: value for key, value in _message(choice).items() if key != "role"}
            for number, call in enumerate(delta.get("tool_calls", ())):
                call["index"] = number
            yield self._delta(index, delta)
            yield self._chunk([_entry(index, choice.ending, delta={}, logprobs=_logprobs(choice))])
        yield from self._ending(rest)

    def _delta(self, choice: int, delta: Json) -> Event:
        """The role comes only once, as clients join each key's strings."""
        role = {} if choice in self.begun else {"role": "assistant"}
        self.begun.add(choice)
        return self._chunk([_entry(choice, None, delta=role | delta)])


def _entry(index: int, ending: str | None, **content: Any) -> Json:
    return {"index": index, "finish_reason": ending, "logprobs": None, **content}


def _message(choice: Choice) -> Json:
    message = Reply(choice.text, "stop", choice.calls, choice.reasoning).message
    return message | {"content": choice.text or None} if choice.calls else message


def _logprobs(choice: Choice) -> Json | None:
    return {"content": logprob_entries(choice.tokens), "refusal": None} if choice.tokens else None


def _texts(answer: Answer) -> list[Json]:
    return [
        _entry(index, choice.ending, text=choice.text, logprobs=_text_logprobs(choice))
        for index, choice in enumerate(answer.choices)
    ]


def _text_logprobs(choice: Choice) -> Json | None:
    if not (tokens := choice.tokens):
        return None
    texts = list(map(text_of, tokens))
    return {
        "tokens": texts,
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [
            {text_of(a): a.logprob for a in (*t.alternatives[::-1], t)} for t in tokens
        ],
        "text_offset": list(accumulate(map(len, texts[:-1]), initial=0)),
    }


def _usage(answer: Answer) -> Json:
    prompt, sampled = answer.prompt_tokens, answer.sampled_tokens
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}
