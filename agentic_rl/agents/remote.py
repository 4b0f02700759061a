"""One episode's calls to a model behind an API."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from agentic_rl.agents.call_options import NO_OPTIONS, CallOptions
from agentic_rl.agents.dialogue import (
    ApiDownError,
    ContextFullError,
    Exchange,
    Recording,
    RefusedCallError,
    Reply,
)
from agentic_rl.agents.messages import THOUGHT_KEYS, normalised
from agentic_rl.agents.schemas import response_format
from agentic_rl.core.episode import Message, Turn
from agentic_rl.core.sampling import FinishReason, SamplingSettings
from agentic_rl.core.tool_call import ToolCall, ToolSchema, functions_of
from agentic_rl.errors import UserError
from agentic_rl.runtime.redaction import redacted_prompt
from agentic_rl.runtime.response_cache import fingerprint
from agentic_rl.runtime.seeds import derive_seed
from agentic_rl.services import errors
from agentic_rl.services.api import Api
from agentic_rl.services.completion import Call, Completion, ReturnedMessage
from agentic_rl.services.dialect import Body
from agentic_rl.services.http import ServiceError, StalledError

# Fields that the agent's own message gives, or that an API returns but does not take.
_NOT_STATE = {"role", "content", "refusal", "tool_calls", "function_call", "annotations", "audio"}
_NOT_CALL_STATE = {"id", "type", "function", "index"}
_OPTIONAL = ("top_p", "presence_penalty", "frequency_penalty")
_USUAL = SamplingSettings(1)
_LOST = ToolCall("", "", {}, "the API could not parse it")


class History:
    """The messages that an API has returned in one episode, with their thoughts and signatures.

    Thinking models refuse a conversation without these, and agents and their frameworks drop them.
    So they are kept here, out of the agent's sight, and a message is known by its calls or text.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, ReturnedMessage] = {}
        self._thought_key = "reasoning_content"  # an API takes a thought back only as it gave it

    def add(self, returned: ReturnedMessage, as_given: Message, place: int) -> None:
        """Keep a message. `as_given` is what the agent got, after `place` other messages."""
        self._known |= dict.fromkeys(_keys(as_given, place), returned)
        if returned.reasoning and not returned.reasoning_content:
            self._thought_key = "reasoning"

    def as_sent(self, messages: list[Message]) -> list[Message]:
        return [
            self._restored(message, place) if message["role"] == "assistant" else message
            for place, message in enumerate(messages)
        ]

    def _restored(self, message: Message, place: int) -> Message:
        sent = {self._thought_key if k == "reasoning_content" else k: v for k, v in message.items()}
        if not (returned := next(filter(None, map(self._known.get, _keys(message, place))), None)):
            return sent
        state = _state(returned, _NOT_STATE)
        if message.get("reasoning_content", returned.thought) != returned.thought:  # it was edited
            state = {key: value for key, value in state.items() if key not in THOUGHT_KEYS}
        elif inline := returned.inline_thought:
            sent.pop(self._thought_key, None)
            head = inline.string.removesuffix(returned.text)
            state["content"] = head + str(message["content"])
        if calls := message.get("tool_calls"):
            sent["tool_calls"] = list(_signed(calls, returned.tool_calls or []))
        return sent | state


def _keys(message: Message, place: int) -> Iterator[Hashable]:
    """Ways to know a message, from the surest. Equal replies can have different thoughts."""
    calls = ToolCall.all_in(message)
    thought = fingerprint(message.get("reasoning_content"))
    whole = [fingerprint([call.name, call.arguments, call.id]) for call in calls]
    without_id = [fingerprint([call.name, call.arguments]) for call in calls]
    by_id = [(call.name, call.id) for call in calls if call.id]
    text = fingerprint(str(message["content"]).strip())
    for mark in [*whole, *without_id, *by_id] or [text]:
        yield from ((mark, place, thought), (mark, place), mark)


def _signed(calls: list[dict[str, Any]], returned: list[Call]) -> Iterator[dict[str, Any]]:
    """Each call with the state of the returned call that it is most like."""
    left = list(returned)
    for call in calls:
        alike = [other for other in left if other.function.name == call["function"]["name"]]
        if not alike:
            yield call
            continue
        original = next((other for other in alike if other.id == call.get("id")), alike[0])
        left.remove(original)
        yield call | _state(original, _NOT_CALL_STATE)


def _state(part: ReturnedMessage | Call, without: set[str]) -> dict[str, Any]:
    return {key: value for key, value in part if key not in without and value not in (None, [])}


class ContentFilteredError(RefusedCallError):
    """The provider's filter ended the reply, so it is not the model's answer."""


@dataclass(frozen=True)
class RemotePolicy:
    api: Api

    def dialogue(self, seed: int, group: int) -> "RemoteDialogue":
        return RemoteDialogue(self.api, seed)


class RemoteDialogue:
    def __init__(self, api: Api, seed: int) -> None:
        self.recording = Recording()
        self._api, self._seed = api, seed
        self._asked: Counter[str] = Counter()
        self._history = History()

    async def reply(
        self,
        messages: list[Message],
        tools: list[ToolSchema],
        settings: SamplingSettings,
        *,
        train: bool = True,
        options: CallOptions = NO_OPTIONS,
    ) -> Exchange:
        messages = normalised(messages)
        if messages[-1]["role"] == "assistant":
            raise ValueError(
                "a remote model takes no prefill, nor a last message of the assistant's"
            )
        functions = functions_of(tools)
        offer = [{"type": "function", "function": function} for function in functions.values()]
        body: Body = {"messages": self._history.as_sent(messages)}
        body |= {"tools": offer} if offer else {}
        body |= _fields(options, settings, offer)
        if settings.constraint:
            body["response_format"] = response_format(settings.constraint)
        completion = await self._ask(body, settings)
        message = completion.message
        calls = [call.among(functions) for call in ToolCall.all_in(message.model_dump())]
        if tools:
            self.recording.count_calls(
                [*calls, *[_LOST] * completion.choices[0].has_malformed_call]
            )
        reply = Reply(message.text, _finish_reason(completion), tuple(calls), message.thought)
        exchange = self._record(reply, messages, settings, completion, train)
        self._history.add(message, exchange.reply.message, len(messages))
        return exchange

    async def continuation(
        self,
        prompt: str,
        settings: SamplingSettings,
        *,
        train: bool = True,
        options: CallOptions = NO_OPTIONS,
    ) -> Exchange:
        prompt = redacted_prompt(prompt)
        completion = await self._ask({"prompt": prompt} | _fields(options, settings, []), settings)
        reply = Reply(completion.choices[0].text or "", _finish_reason(completion))
        history = [{"role": "user", "content": prompt}]
        return self._record(reply, history, settings, completion, train)

    def prompt_tokens(
        self, messages: list[Message], tools: list[ToolSchema], options: CallOptions
    ) -> int:
        raise ValueError("a remote model's tokens cannot be counted, as its tokenizer is not here")

    async def _ask(self, body: Body, settings: SamplingSettings) -> Completion:
        # No `stop`: APIs leave that string out without saying so, where `Chat` promises to keep it.
        body |= {"max_tokens": settings.max_new_tokens, "temperature": settings.temperature}
        body |= {k: v for k in _OPTIONAL if (v := getattr(settings, k)) != getattr(_USUAL, k)}
        # Counted for each body, as an agent's concurrent calls come in no fixed order.
        asked = fingerprint(body)
        self._asked[asked] += 1
        draw = derive_seed(self._seed, self._asked[asked])
        try:
            with self.recording.waiting.running():
                completion = await self._api.complete(body, draw)
        except ServiceError as error:
            if errors.is_full_context(error):
                self.recording.note_full_context()
                raise ContextFullError(str(error)) from None
            kind = ApiDownError if error.may_pass else RefusedCallError
            key = " (api.timeout_s)" if isinstance(error, StalledError) else ""
            raise self._noted(kind(f"{error}{key}")) from None
        except UserError as error:
            self._noted(error)
            raise
        if (choice := completion.choices[0]).is_filtered:
            ending = f"{self._api.url} ended the reply with {choice.finish_reason!r}"
            raise self._noted(ContentFilteredError(ending))
        return completion

    def _noted(self, error: Exception) -> Exception:
        """Records the error, in case the agent catches it."""
        self.recording.sampler_error = error
        return error

    def _record(
        self,
        reply: Reply,
        history: list[Message],
        settings: SamplingSettings,
        answer: Completion,
        train: bool,
    ) -> Exchange:
        if ends := [reply.text.index(s) + len(s) for s in settings.stop if s in reply.text]:
            reply = replace(reply, text=reply.text[: min(ends)], finish_reason="stop")
        reply = replace(reply, raw_text="\n\n".join(filter(None, (reply.reasoning, reply.text))))
        turn = Turn(None, [], [], None, None, settings, reply.finish_reason, reply.message)
        tokens = answer.tokens()
        self.recording.own_counts.update(tokens)
        read, written = tokens["prompt_tokens"], tokens["completion_tokens"]
        index = self.recording.add(replace(turn, train=train), list(history))
        if answer.limited_by_context and reply.finish_reason == "length":
            self.recording.note_full_context()
        return Exchange(reply, reply.text, index, read, written)


def _fields(options: CallOptions, settings: SamplingSettings, offer: list[ToolSchema]) -> Body:
    """The options as OpenAI's API takes them. A ValueError names one that it has no field for."""
    hints = {k: v for k, v in options.hints.items() if k in ("reasoning_effort", "verbosity")}
    lacking = {
        "logprobs": options.logprobs is not None,
        "a choice or a regular expression": options.pattern is not None,
        "chat_template_kwargs": options.template,
        "repetition_penalty": settings.repetition_penalty != 1,
        "stop_token_ids": settings.stop_ids,
        "a switch that turns thinking on (enable_thinking or thinking)": options.thinks,
        # The run's own are left to `model.extra_body`.
        "top_k": "top_k" in options.own_settings,
        "min_p": "min_p" in options.own_settings and settings.min_p,
        "min_tokens": "min_new_tokens" in options.own_settings and settings.min_new_tokens,
    }
    if name := next(filter(lacking.get, lacking), None):
        raise ValueError(f"{name} cannot be passed on to a remote model")
    body: Body = hints | ({"reasoning_effort": "none"} if options.thinks is False else {})
    body |= {"parallel_tool_calls": False} if offer and options.one_call else {}
    if names := options.must_call:
        named = {"type": "function", "function": {"name": names[0]}}
        body["tool_choice"] = "required" if len(names) > 1 else named
        body["tools"] = [tool for tool in offer if tool["function"]["name"] in names]
    return body


def _finish_reason(completion: Completion) -> FinishReason:
    return "length" if completion.choices[0].finish_reason == "length" else "stop"
