"""A model's chat template, given conversations in the form that it reads, and losing none of them.

What a template reads is found by trying it on short conversations, once for each process.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from agentic_rl.agents.messages import THOUGHT_KEYS, as_parts, is_image, joined
from agentic_rl.agents.text import NO_TEXT, Escaped, TextCodec, escaper
from agentic_rl.agents.thinking import Split, ThoughtChannel, ThoughtMarks, find_marks
from agentic_rl.agents.tool_formats.base import ToolFormat
from agentic_rl.agents.tool_formats.choice import choose_format
from agentic_rl.core.episode import Message
from agentic_rl.core.tool_call import ToolCall, ToolSchema

# Words that no template holds, to find again in what it writes.
QUESTION, THOUGHT, ANSWER = "QuestionProbe", "ThoughtProbe", "AnswerProbe"
ASKED = {"role": "user", "content": QUESTION}
ANSWERED = {"role": "assistant", "content": ANSWER}
_THOUGHT_OUT = ANSWERED | dict.fromkeys(THOUGHT_KEYS, THOUGHT)


class ChatTemplate:
    """Renders `normalised` messages as text in `TextCodec`'s escaped form."""

    def __init__(self, codec: TextCodec, tool_format_name: str = "auto") -> None:
        self.codec = codec
        self._tool_format_name = tool_format_name
        self._proved_shapes: set[Hashable] = set()

    @cached_property
    def tool_format(self) -> ToolFormat:
        return choose_format(self._tool_format_name, self.codec)

    @cached_property
    def marks(self) -> ThoughtMarks | None:
        """How the template marks a thought, or None if it knows none."""
        source = str(self.codec.tokenizer.chat_template)
        return find_marks(source, self.tried(ASKED, _THOUGHT_OUT), THOUGHT, ANSWER)

    @cached_property
    def keeps_thoughts_in_content(self) -> bool:
        """Whether a thought reaches the model only as the start of its message's content."""
        if not self.marks or THOUGHT in self.tried(ASKED, _THOUGHT_OUT):
            return False
        reply = ANSWERED | {"content": Escaped(self.marks.around(THOUGHT) + ANSWER)}
        return THOUGHT in self.tried(ASKED, reply)

    def render(self, messages: list[Message], tools: list[ToolSchema], asks: bool = True) -> str:
        """The conversation's text. With `asks`, it ends where the assistant's reply begins.

        It raises a ValueError if the template refuses the conversation, or leaves out a message.
        """
        if (shape := (_shape(messages), bool(tools), asks)) not in self._proved_shapes:
            self._require_all_written(messages, tools, asks)
            self._proved_shapes.add(shape)
        return self._render(messages, tools, asks)

    def split(self, reply: Message) -> Split:
        """A message's thought and answer, whether the thought has a key or begins the content."""
        thought, content = reply.get("reasoning_content", ""), reply["content"]
        if thought or not self.marks or not _is_plain(content):
            return Split(thought, content)
        return self.marks.split_given(content)

    def escape_reply(self, text: Any) -> Any:
        """Escape an assistant's text, but for the tokens that a reply can hold, as <tool_call>."""
        return Escaped(self._escape_frame(text)) if _is_plain(text) else text

    def escape_part(self, text: Any) -> Any:
        """As `escape_reply`, for a thought or an answer alone, where a mark is only quoted."""
        if self.marks and _is_plain(text):
            for mark in (self.marks.opening, self.marks.closing):
                text = text.replace(mark, self.codec.escape(mark))
        return self.escape_reply(text)

    def tried(self, *messages: Message) -> str:
        """What the template makes of a conversation, or nothing if it refuses."""
        if self._needs_parts:
            messages = tuple(m | {"content": as_parts(m["content"])} for m in messages)
        return _or_nothing(self.codec, list(messages), asks=messages[-1]["role"] != "assistant")

    def _render(self, messages: list[Message], tools: list[ToolSchema], asks: bool) -> str:
        messages = [self._reply(m) if m["role"] == "assistant" else m for m in messages]
        if tools or any(m["role"] == "tool" or "tool_calls" in m for m in messages):
            messages, tools = self.tool_format.prompt(messages, tools, self.codec.escape)
        if self.marks and self.keeps_thoughts_in_content:
            messages = [self._with_thought_in_content(m, self.marks) for m in messages]
        if messages[0]["role"] == "system" and not self._has_system_role:
            messages = _with_system_as_user(self.codec.escape(messages))
        if self._needs_parts:
            messages = [m | {"content": as_parts(m["content"] or "")} for m in messages]
        try:
            return self.codec.render(self.codec.escape(messages), tools, asks=asks)
        except (TemplateError, TypeError) as error:
            roles = ", ".join(message["role"] for message in messages[-8:])
            raise ValueError(
                f"the chat template refuses a conversation whose last roles are {roles}: {error}"
            ) from error

    def _reply(self, message: Message) -> Message:
        """An assistant's message, with its thought under every key that some template reads."""
        is_bare = message["content"] and message.keys() == {"role", "content"}
        if is_bare and self.keeps_thoughts_in_content:
            return message | {"content": self.escape_reply(message["content"])}
        thought, content = self.split(message)
        reply = {key: value for key, value in message.items() if key != "reasoning_content"}
        if thought:
            reply |= dict.fromkeys(THOUGHT_KEYS, self.escape_part(thought))
        elif not content and "tool_calls" not in reply and self._refuses_empty_replies:
            content = NO_TEXT  # or a model could fail its episode, and so escape a low reward
        return reply | {"content": self.escape_part(content)}

    def _with_thought_in_content(self, message: Message, marks: ThoughtMarks) -> Message:
        if "reasoning_content" not in message:
            return message
        answer = self.codec.escape(message["content"])
        return message | {"content": Escaped(marks.around(message["reasoning_content"]) + answer)}

    def _require_all_written(
        self, messages: list[Message], tools: list[ToolSchema], asks: bool
    ) -> None:
        """Raise a ValueError if the template leaves out a message or a call.

        Each text is replaced by a word of its own, as templates may trim or quote a real one.
        """
        names: dict[str, str] = {}
        words = (f"Probe{number}Word" for number in itertools.count())
        marked = [self._marked(message, words, names) for message in messages]
        text = self._render(marked, tools, asks)
        if lost := next((name for word, name in names.items() if word not in text), None):
            raise ValueError(f"the chat template leaves out {lost}, so the model would not see it")

    def _marked(self, message: Message, words: Iterator[str], names: dict[str, str]) -> Message:
        """The message with a word in place of each text. `names` gets what each stands for."""
        role, calls = message["role"], ToolCall.all_in(message)

        def word(name: str) -> str:
            names[new := next(words)] = name
            return new

        def part(old: Any) -> Any:
            if is_image(old):
                return old
            place = "text beside a tool call" if calls else f"{role} message"
            return old | {"text": word(f"the {place} {old['text']!r:.60}")}

        # gpt-oss takes the text beside a call for a thought, and so drops it once it has answered.
        is_thought = calls and isinstance(self.marks, ThoughtChannel)
        if (content := message["content"]) and not is_thought:
            content = joined([list(map(part, as_parts(content)))])
        new_calls = [
            ToolCall(call.id, call.name, {"probe": word(f"a call of {call.name}")}).as_json()
            for call in calls
        ]
        return message | {"content": content} | ({"tool_calls": new_calls} if calls else {})

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether content must be a list of parts, as in some vision models' templates."""
        in_parts = ASKED | {"content": as_parts(QUESTION)}
        texts = (_or_nothing(self.codec, [message], asks=True) for message in (ASKED, in_parts))
        return [QUESTION in text for text in texts] == [False, True]

    @cached_property
    def _has_system_role(self) -> bool:
        return ANSWER in self.tried({"role": "system", "content": ANSWER}, ASKED)

    @cached_property
    def _refuses_empty_replies(self) -> bool:
        return not self.tried(ASKED, ANSWERED | {"content": ""}, ASKED)

    @cached_property
    def _escape_frame(self) -> Callable[[str], str]:
        """Escapes the special tokens, and the others that frame messages, but for thought marks."""
        result = {"role": "tool", "content": ANSWER}
        frames = self.tried(ASKED, ANSWERED, ASKED) + self.tried(ASKED, ANSWERED, result)
        marks = self.marks
        own = f"{marks.opening} {marks.closing}" if marks and type(marks) is ThoughtMarks else ""
        return escaper(
            token.content
            for id, token in self.codec.markup.items()
            if (token.special or token.content in frames or id in self.codec.ends)
            and token.content not in own
        )


def _is_plain(text: Any) -> bool:
    return isinstance(text, str) and not isinstance(text, Escaped)


def _or_nothing(codec: TextCodec, messages: list[Message], *, asks: bool) -> str:
    try:
        return codec.render(messages, None, asks=asks)
    except (TemplateError, TypeError):
        return ""


def _shape(messages: list[Message]) -> Hashable:
    """What decides whether a template writes a message: its kind, its neighbours and the count."""
    kinds = list(map(_kind, messages))
    return kinds[0], frozenset(itertools.pairwise(kinds)), kinds[-1], len(kinds).bit_length()


def _kind(message: Message) -> Hashable:
    content, calls = message["content"], message.get("tool_calls", ())
    return message["role"], bool(content), isinstance(content, list), min(len(calls), 2)


def _with_system_as_user(escaped: list[Message]) -> list[Message]:
    """The system text begins the first question, as Gemma 3's and Mistral's templates have it."""
    system, *rest = escaped
    if not rest or rest[0]["role"] != "user":
        return [system | {"role": "user"}, *rest]
    both = joined([system["content"], rest[0]["content"]])
    return [rest[0] | {"content": Escaped(both) if isinstance(both, str) else both}, *rest[1:]]
