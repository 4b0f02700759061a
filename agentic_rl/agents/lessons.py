"""A model with a library's lessons in its prompt, so that any agent can use them unchanged."""

from collections.abc import Callable
from dataclasses import dataclass

from agentic_rl.agents.dialogue import (
    ApiDownError,
    ContextFullError,
    Dialogue,
    Exchange,
    RefusedCallError,
    Speaker,
)
from agentic_rl.core.episode import Message
from agentic_rl.core.errors import UserError
from agentic_rl.core.library import Lessons, Opinion
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.core.tool_call import ToolSchema

_PREFACE = "These lessons come from earlier attempts at similar tasks. Use those that apply."


@dataclass(frozen=True)
class Taught:
    speaker: Speaker
    lessons: Callable[[], Lessons]  # read as each episode begins

    def dialogue(self, seed: int, group: int) -> Dialogue:
        plain, lessons = self.speaker.dialogue(seed, group), self.lessons()
        listed = (f"[{id}] {text}" for id, text in lessons.items())
        return _TaughtDialogue(plain, "\n".join([_PREFACE, *listed])) if lessons else plain


class _TaughtDialogue:
    def __init__(self, plain: Dialogue, text: str) -> None:
        self.recording = plain.recording
        self._plain, self._text = plain, text

    async def reply(
        self, messages: list[Message], tools: list[ToolSchema], settings: SamplingSettings
    ) -> Exchange:
        first, *rest = messages
        if first["role"] != "system":
            opening = [{"role": "system", "content": self._text}, first]
        elif isinstance(first["content"], list):
            opening = [
                first | {"content": [*first["content"], {"type": "text", "text": self._text}]}
            ]
        else:
            opening = [first | {"content": f"{first['content']}\n\n{self._text}"}]
        return await self._plain.reply(opening + rest, tools, settings)

    async def continuation(self, prompt: str, settings: SamplingSettings) -> Exchange:
        return await self._plain.continuation(f"{self._text}\n\n{prompt}", settings)


@dataclass(frozen=True)
class ModelReviewer:
    speaker: Speaker
    settings: SamplingSettings

    async def __call__(self, messages: list[Message], seed: int) -> Opinion:
        try:
            exchange = await self.speaker.dialogue(seed, seed).reply(messages, [], self.settings)
        except (ContextFullError, RefusedCallError) as error:
            return Opinion("", 0, str(error), isinstance(error, RefusedCallError))
        except ApiDownError as error:  # skipping would make the library depend on the outage
            raise UserError(f"{error}; the same command resumes") from error
        is_cut = exchange.reply.finish_reason == "length"
        tokens = exchange.prompt_tokens + exchange.sampled_tokens
        flaw = "it was cut off at library.max_new_tokens" if is_cut else None
        return Opinion(exchange.reply.text, tokens, flaw)
