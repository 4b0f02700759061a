"""An experience library: reading its file, and putting its lessons into any agent's prompts."""

import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentic_rl.agents.call_options import NO_OPTIONS, CallOptions
from agentic_rl.agents.dialogue import ChatModel, Dialogue, Exchange
from agentic_rl.agents.messages import with_system_text
from agentic_rl.core.episode import Message
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.core.tool_call import ToolSchema
from agentic_rl.errors import UserError
from agentic_rl.runtime.encoding import find_encoding

Lessons = dict[str, str]  # by id
LIBRARY_FILE = "experiences.json"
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
        self,
        messages: list[Message],
        tools: list[ToolSchema],
        settings: SamplingSettings,
        *,
        train: bool = True,
        options: CallOptions = NO_OPTIONS,
    ) -> Exchange:
        taught = with_system_text(messages, self._text)
        return await self._plain.reply(taught, tools, settings, train=train, options=options)

    async def continuation(
        self,
        prompt: str,
        settings: SamplingSettings,
        *,
        train: bool = True,
        options: CallOptions = NO_OPTIONS,
    ) -> Exchange:
        taught = f"{self._text}\n\n{prompt}"
        return await self._plain.continuation(taught, settings, train=train, options=options)

    def prompt_tokens(
        self, messages: list[Message], tools: list[ToolSchema], options: CallOptions
    ) -> int:
        return self._plain.prompt_tokens(with_system_text(messages, self._text), tools, options)


def library_file(path: Path) -> Path:
    """The file itself, the one in a folder, or a run's newest."""
    if not path.is_dir():
        return path
    steps = (
        f for f in path.glob(f"step_*/{LIBRARY_FILE}") if re.fullmatch(r"step_\d+", f.parent.name)
    )
    newest = max(steps, key=lambda file: int(file.parent.name[5:]), default=None)
    return newest or path / LIBRARY_FILE


def read_library(path: Path) -> Lessons:
    file = library_file(path)
    try:
        text = file.read_text(find_encoding(file, "save it as UTF-8"))
        lessons = json.loads(text, object_pairs_hook=_without_repeats)
    except OSError as error:
        raise UserError(f"cannot read the library {file}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not a library: {error}") from error
    if not isinstance(lessons, dict):
        raise UserError(f'{file} must be an object of lessons by id, such as {{"G0": "..."}}')
    for id, lesson in lessons.items():
        if not isinstance(lesson, str) or not lesson.strip():
            raise UserError(f"{file}: the lesson {id} must be text, not {lesson!r:.60}")
    return lessons


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [id for id, count in Counter(id for id, _ in pairs).items() if count > 1]:
        raise ValueError(f"the id {repeated[0]} is used twice")
    return dict(pairs)
