"""One episode's calls to the API."""

from collections import Counter
from dataclasses import dataclass, replace

import openai

from agentic_rl.agents.dialogue import (
    ApiDownError,
    ContextFullError,
    Exchange,
    RefusedCallError,
    Reply,
)
from agentic_rl.agents.messages import normalised
from agentic_rl.agents.recording import Recording
from agentic_rl.agents.remote import errors
from agentic_rl.agents.remote.api import Api, Body, Completion
from agentic_rl.core.episode import Message, Turn
from agentic_rl.core.errors import UserError
from agentic_rl.core.memo import fingerprint
from agentic_rl.core.sampling import FinishReason, SamplingSettings
from agentic_rl.core.seeds import derive_seed
from agentic_rl.core.tool_call import ToolCall, ToolSchema, functions_of

_OPTIONAL = ("top_p", "presence_penalty", "frequency_penalty")
_USUAL = SamplingSettings(1)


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
        self._thought_key = "reasoning_content"  # an API takes a thought back only as it gave it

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
        body: Body = {"messages": list(map(self._as_sent, messages))}
        body |= {"tools": offer} if offer else {}
        completion = await self._ask(body, settings)
        message = completion.choices[0].message
        assert message
        calls = [call.among(functions) for call in ToolCall.all_in(message.model_dump())]
        if tools:
            self.recording.count_calls(calls)
        if message.reasoning and not message.reasoning_content:
            self._thought_key = "reasoning"
        thought = message.reasoning_content or message.reasoning or ""
        reply = Reply(message.content or "", _finish_reason(completion), tuple(calls), thought)
        return self._record(reply, messages, settings, completion)

    async def continuation(self, prompt: str, settings: SamplingSettings) -> Exchange:
        completion = await self._ask({"prompt": prompt}, settings)
        reply = Reply(completion.choices[0].text or "", _finish_reason(completion))
        return self._record(reply, [{"role": "user", "content": prompt}], settings, completion)

    def _as_sent(self, message: Message) -> Message:
        return {self._thought_key if k == "reasoning_content" else k: v for k, v in message.items()}

    async def _ask(self, body: Body, settings: SamplingSettings) -> Completion:
        # No `stop`: APIs leave that string out without saying so, where `Chat` promises to keep it.
        body |= {"max_tokens": settings.max_new_tokens, "temperature": settings.temperature}
        body |= {k: v for k in _OPTIONAL if (v := getattr(settings, k)) != getattr(_USUAL, k)}
        # Counted for each body, as an agent's concurrent calls come in no fixed order.
        asked = fingerprint(body)
        self._asked[asked] += 1
        draw = derive_seed(self._seed, self._asked[asked])
        try:
            return await self._api.complete(body, draw, self.recording.waiting)
        except openai.OpenAIError as error:
            raise self._noted(error) from None
        except UserError as error:
            self.recording.sampler_error = error
            raise

    def _noted(self, error: openai.OpenAIError) -> Exception:
        """As our own error, and recorded, in case the agent catches it."""
        said = self._api.masked(error)
        if errors.is_full_context(error):
            self.recording.ran_out_of_context = True
            return ContextFullError(said)
        kind = ApiDownError if errors.may_pass(error) else RefusedCallError
        self.recording.sampler_error = kind(f"{self._api.url}: {said}")
        return self.recording.sampler_error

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
        return Exchange(reply, reply.text, self.recording.add(turn, list(history)), read, written)


def _finish_reason(completion: Completion) -> FinishReason:
    return "length" if completion.choices[0].finish_reason == "length" else "stop"
