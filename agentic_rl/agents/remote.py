"""A model behind an OpenAI-compatible API. It gives no tokens, so it can only be evaluated."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import openai

from agentic_rl.agents.dialogue import ContextFullError, Exchange, Reply
from agentic_rl.agents.recording import Recording
from agentic_rl.core.episode import Message, Turn
from agentic_rl.core.errors import UserError
from agentic_rl.core.sampling import FinishReason, SamplingSettings
from agentic_rl.core.tool_call import ToolCall, ToolSchema, functions_of
from agentic_rl.tools.tool import call_off_loop

_HOPELESS = (openai.AuthenticationError, openai.PermissionDeniedError, openai.NotFoundError)


@dataclass(frozen=True)
class RemotePolicy:
    client: openai.OpenAI  # a blocking one serves any event loop
    model: str

    def dialogue(self, seed: int, group: int) -> "RemoteDialogue":
        return RemoteDialogue(self.client, self.model)


class RemoteDialogue:
    def __init__(self, client: openai.OpenAI, model: str) -> None:
        self.recording = Recording()
        self._client, self._model = client, model

    async def reply(
        self, messages: list[Message], tools: list[ToolSchema], settings: SamplingSettings
    ) -> Exchange:
        functions = functions_of(tools)
        offer = [{"type": "function", "function": function} for function in functions.values()]
        create = self._client.chat.completions.create
        response = await self._ask(create, settings, messages=messages, tools=offer or openai.omit)
        choice = response.choices[0]
        calls = [call.among(functions) for call in ToolCall.all_in(choice.message.model_dump())]
        if tools:
            self.recording.count_calls(calls)
        reply = Reply(choice.message.content or "", _finish_reason(choice), tuple(calls))
        return self._record(reply, messages, settings, response.usage)

    async def continuation(self, prompt: str, settings: SamplingSettings) -> Exchange:
        response = await self._ask(self._client.completions.create, settings, prompt=prompt)
        reply = Reply(response.choices[0].text, _finish_reason(response.choices[0]))
        return self._record(reply, [{"role": "user", "content": prompt}], settings, response.usage)

    async def _ask(
        self, create: Callable[..., Any], settings: SamplingSettings, **body: Any
    ) -> Any:
        # APIs leave a stop string out without saying so, where `Chat` promises to keep it.
        wanted = {"max_tokens": settings.max_new_tokens, "temperature": settings.temperature}
        optional = ("top_p", "presence_penalty", "frequency_penalty")
        usual = SamplingSettings(1)
        wanted |= {k: v for k in optional if (v := getattr(settings, k)) != getattr(usual, k)}
        try:
            return await call_off_loop(create, model=self._model, **wanted, **body)
        except openai.OpenAIError as error:
            if getattr(error, "code", None) == "context_length_exceeded":
                self.recording.ran_out_of_context = True
                raise ContextFullError(str(error)) from error
            self.recording.sampler_error = self._explained(error)
            raise

    def _explained(self, error: openai.OpenAIError) -> Exception:
        if not isinstance(error, _HOPELESS):
            return error
        said = str(error).replace(self._client.api_key, "***")
        return UserError(f"{self._client.base_url} refuses the key or {self._model}: {said}")

    def _record(
        self, reply: Reply, history: list[Message], settings: SamplingSettings, usage: Any
    ) -> Exchange:
        if ends := [reply.text.index(s) + len(s) for s in settings.stop if s in reply.text]:
            reply = replace(reply, text=reply.text[: min(ends)], finish_reason="stop")
        turn = Turn(None, [], [], None, None, settings, reply.finish_reason, reply.message)
        counts = (usage.prompt_tokens, usage.completion_tokens) if usage else (0, 0)
        return Exchange(reply, reply.text, self.recording.add(turn, list(history)), *counts)


def _finish_reason(choice: Any) -> FinishReason:
    return "length" if choice.finish_reason == "length" else "stop"
