"""One episode's calls to the API."""

from collections import Counter
from dataclasses import dataclass, replace

from agentic_rl.agents.dialogue import (
    ApiDownError,
    ContextFullError,
    Exchange,
    RefusedCallError,
    Reply,
)
from agentic_rl.agents.messages import normalised
from agentic_rl.agents.recording import Recording
from agentic_rl.agents.remote.history import History
from agentic_rl.core.episode import Message, Turn
from agentic_rl.core.errors import UserError
from agentic_rl.core.memo import fingerprint
from agentic_rl.core.redaction import redacted_prompt
from agentic_rl.core.sampling import FinishReason, SamplingSettings
from agentic_rl.core.seeds import derive_seed
from agentic_rl.core.tool_call import ToolCall, ToolSchema, functions_of
from agentic_rl.services import errors
from agentic_rl.services.api import Api
from agentic_rl.services.completion import Completion
from agentic_rl.services.dialect import Body
from agentic_rl.services.http import ServiceError, StalledError

_OPTIONAL = ("top_p", "presence_penalty", "frequency_penalty")
_USUAL = SamplingSettings(1)
_LOST = ToolCall("", "", {}, "the API could not parse it")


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
        self, messages: list[Message], tools: list[ToolSchema], settings: SamplingSettings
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
        completion = await self._ask(body, settings)
        message = completion.message
        calls = [call.among(functions) for call in ToolCall.all_in(message.model_dump())]
        if tools:
            self.recording.count_calls(
                [*calls, *[_LOST] * completion.choices[0].has_malformed_call]
            )
        reply = Reply(message.text, _finish_reason(completion), tuple(calls), message.thought)
        exchange = self._record(reply, messages, settings, completion)
        self._history.add(message, exchange.reply.message, len(messages))
        return exchange

    async def continuation(self, prompt: str, settings: SamplingSettings) -> Exchange:
        prompt = redacted_prompt(prompt)
        completion = await self._ask({"prompt": prompt}, settings)
        reply = Reply(completion.choices[0].text or "", _finish_reason(completion))
        return self._record(reply, [{"role": "user", "content": prompt}], settings, completion)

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
        self, reply: Reply, history: list[Message], settings: SamplingSettings, answer: Completion
    ) -> Exchange:
        if ends := [reply.text.index(s) + len(s) for s in settings.stop if s in reply.text]:
            reply = replace(reply, text=reply.text[: min(ends)], finish_reason="stop")
        reply = replace(reply, raw_text="\n\n".join(filter(None, (reply.reasoning, reply.text))))
        turn = Turn(None, [], [], None, None, settings, reply.finish_reason, reply.message)
        tokens = answer.tokens()
        self.recording.counts.update(tokens)
        read, written = tokens["prompt_tokens"], tokens["completion_tokens"]
        index = self.recording.add(turn, list(history))
        if answer.limited_by_context and reply.finish_reason == "length":
            self.recording.note_full_context()
        return Exchange(reply, reply.text, index, read, written)


def _finish_reason(completion: Completion) -> FinishReason:
    return "length" if completion.choices[0].finish_reason == "length" else "stop"
