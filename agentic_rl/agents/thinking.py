"""How each family of models marks a thought, and so where its answer begins."""

import re
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from agentic_rl.agents.tool_formats.harmony import split_channels


class Split(NamedTuple):
    thought: str
    answer: str


@dataclass(frozen=True)
class ThoughtMarks:
    """A thought that stands between two marks, before the answer."""

    opening: str
    closing: str
    layout: str = "{opening}{thought}{closing}"  # for a template that does not write one itself
    is_always_on: ClassVar[bool] = False

    def split(self, text: str) -> Split:
        """A reply's thought and answer. An unfinished thought leaves no answer.

        As in the templates, the last closing mark counts, and the opening mark may be missing.
        """
        closed, closing, rest = text.rpartition(self.closing)
        answer, opening, unfinished = rest.partition(self.opening)
        if not closing and not opening:
            return Split("", text)
        thoughts = (closed.replace(self.opening, "", 1).strip(), unfinished.strip())
        return Split("\n".join(filter(None, thoughts)), answer.lstrip())

    def split_given(self, content: str) -> Split:
        """As `split`, for a message that was not sampled, in which an answer may quote a mark."""
        before, opening, _ = content.partition(self.opening)
        if opening and before.strip() and self.closing not in before:
            return Split("", content)
        closed, closing, answer = content.rpartition(self.closing)
        if not closing:
            return self.split(content)
        return Split(self.split(closed + closing).thought, answer.lstrip())

    def cue(self, prompt: str) -> str:
        """The marks with which a prompt ends, to open a thought or to forbid one, with blanks."""
        head = prompt.rstrip().removesuffix(self.closing).rstrip().removesuffix(self.opening)
        return prompt[len(head.rstrip()) :]

    def is_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening)

    def around(self, thought: str) -> str:
        return self.layout.format(opening=self.opening, thought=thought, closing=self.closing)


@dataclass(frozen=True)
class ThoughtChannel(ThoughtMarks):
    """A reply of several messages, each with a header. `closing` separates any two of them."""

    answer_header: str = ""

    def split(self, text: str) -> Split:
        messages = [message.lstrip() for message in text.split(self.closing)]
        thoughts = (m.removeprefix(self.opening) for m in messages if m.startswith(self.opening))
        others = (m for m in messages if not m.startswith(self.opening))
        answers = (message.removeprefix(self.answer_header) for message in others)
        return Split("\n".join(thoughts).strip(), "\n".join(filter(None, answers)))

    def split_given(self, content: str) -> Split:
        return self.split(content)

    def cue(self, prompt: str) -> str:
        return ""


class _Harmony(ThoughtChannel):
    is_always_on = True

    def split(self, text: str) -> Split:
        thought, answer = split_channels(text)
        return Split(thought.strip(), answer)


_KNOWN = (
    ThoughtMarks("<think>", "</think>", "{opening}\n{thought}\n{closing}\n\n"),
    ThoughtMarks("[THINK]", "[/THINK]"),  # Mistral
    ThoughtMarks("<|channel>thought", "<channel|>", "{opening}\n{thought}\n{closing}"),  # Gemma 4
    _Harmony("<|channel|>analysis<|message|>", "<|end|>"),  # gpt-oss
    ThoughtChannel(  # Muse
        "to=self<|message|>", "<|eom|><|start|>assistant", answer_header="to=user<|message|>"
    ),
    ThoughtChannel(  # Inkling
        "<|content_thinking|>", "<|end_message|><|message_model|>", answer_header="<|content_text|>"
    ),
)
_MARK = r"(<[^<>\s]+>|\[[^\[\]\s]+\]|◁[^◁▷\s]+▷)"


def find_marks(source: str, written: str, thought: str, answer: str) -> ThoughtMarks | None:
    """The marks of the template with this `source`, or None if it knows no thought.

    `written` is what it makes of a reply with that `thought` and `answer`.
    """
    for marks in _KNOWN:
        is_named = not isinstance(marks, ThoughtChannel) and marks.closing in source
        if is_named or marks.opening in source + written:
            return marks
    if found := re.search(rf"{_MARK}\s*{thought}\s*{_MARK}\s*{answer}", written):
        return ThoughtMarks(found[1], found[2])
    if thought in written:
        raise ValueError(
            f"the chat template writes a thought in a way that is not known: {written[-160:]!r}"
        )
    return None
