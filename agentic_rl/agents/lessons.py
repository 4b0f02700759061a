"""A model with a library's lessons in its prompt, so that any agent can use them unchanged."""

from collections.abc import Callable
from dataclasses import dataclass

from agentic_rl.agents.dialogue import ChatModel, Dialogue, Exchange
from agentic_rl.agents.messages import with_system_text
from agentic_rl.core.episode import Message
from agentic_rl.core.library import Lessons
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.core.tool_call import ToolSchema

_PREFACE = "These lessons come from earlier attempts at similar tasks. Use those that apply."


@dataclass(frozen=True)
class Taught:
    chat_model: ChatModel
    lessons: Callable[[], Lessons]  # read as each episode begins

    def dialogue(self, seed: int, group: int) -> Dialogue:
        plain, lessons = self.chat_model.dialogue(seed, group), self.lessons()
        listed = (f"[{id}] {text}" for id, text in lessons.items())
        return _TaughtDialogue(plain, "\n".join([_PREFACE, *listed])) if lessons else plain


class _TaughtDialogue:
    def __init__(self, plain: Dialogue, text: str) -> None:
        self.recording = plain.recording
        self._plain, self._text = plain, text

    async def reply(
        self, messages: list[Message], tools: list[ToolSchema], settings: SamplingSettings
    ) -> Exchange:
        return await self._plain.reply(with_system_text(messages, self._text), tools, settings)

    async def continuation(self, prompt: str, settings: SamplingSettings) -> Exchange:
        return await self._plain.continuation(f"{self._text}\n\n{prompt}", settings)
