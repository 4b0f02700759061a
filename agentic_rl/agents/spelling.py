"""Between a reply as a message and as the text that the model writes, in both directions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from agentic_rl.agents.drafts import before_marks, without_begun
from agentic_rl.agents.template import ANSWER, ANSWERED, ASKED, QUESTION, ChatTemplate
from agentic_rl.agents.text import Escaped, escaper, unescaped
from agentic_rl.agents.thinking import Split, ThoughtChannel, ThoughtMarks
from agentic_rl.core.episode import Message
from agentic_rl.core.tool_call import ToolCall, ToolSchema, functions_of, tool_schema

_PREFILL_END = "PrefillProbe"


@dataclass(frozen=True)
class Speller:
    """Reads and writes replies. Its texts are escaped, so only a sampled mark ends a thought."""

    template: ChatTemplate

    def read(self, text: str, prompt: str) -> Split:
        """The thought and the answer in what the model wrote after `prompt`."""
        if not (marks := self.template.marks):
            return Split("", text.removesuffix(self._footer))
        thought, answer = marks.split(self._whole(text, prompt, marks))
        return Split(thought, answer.removesuffix(self._footer))

    def read_constrained(self, text: str, prompt: str) -> Split:
        """As `read`, where the answer is JSON, whose strings may spell marks that are no tokens."""
        marks = self.template.marks
        if not marks or isinstance(marks, ThoughtChannel):
            return self.read(text, prompt)
        start = 0
        if marks.is_open(prompt) or text.lstrip().startswith(marks.opening):
            start = len("".join(text.partition(marks.closing)[:2]))
        quoted = escaper([marks.opening, marks.closing])(text[start:])
        return self.read(text[:start] + quoted, prompt)

    def read_unfinished(
        self, text: str, prompt: str, tools: list[ToolSchema], *, is_constrained: bool
    ) -> Split:
        """As `read`, without what may turn out to be a mark or a tool call."""
        marks, escape = self.template.marks, self.template.codec.escape
        signs = [self._footer] if self._footer else []
        if marks:
            signs += (marks.opening, marks.closing, escape(marks.opening), escape(marks.closing))
        if isinstance(marks, ThoughtChannel):
            signs += filter(None, [marks.answer_header])
        read = self.read_constrained if is_constrained else self.read
        thought, answer = read(without_begun(text, signs), prompt)
        answer = unescaped(answer)
        if tools:
            answer = before_marks(answer, self.template.tool_format.signs_of_calls(tools))
        return Split(unescaped(thought), answer)

    def as_written(self, reply: Message, prompt: str, tools: Sequence[ToolSchema] = ()) -> str:
        """What the model should write after `prompt`, up to the token that ends its turn."""
        codec = self.template.codec
        *ids, end = self.ids(reply, list(tools), prompt)
        # After a token, as SentencePiece drops the space that begins a text.
        return codec.decode([end, *ids]).removeprefix(codec.decode([end]))

    def as_sampled(self, reply: Message, text: str, prompt: str) -> Message:
        """What to give the template in place of `reply`, which the model wrote as `text`.

        A template would spell the reply's calls in its own way, and so start a branch. Where it
        can, it gets them as content, just as they were sampled.
        """
        marks = self.template.marks
        needs_calls = "tool_calls" in reply and not self._takes_spelling
        if needs_calls or isinstance(marks, ThoughtChannel):
            return reply
        thought, answer = self.read(text, prompt)
        if marks and self.template.keeps_thoughts_in_content and "reasoning_content" in reply:
            return {"role": "assistant", "content": Escaped(self._whole(text, prompt, marks))}
        sampled = {"role": "assistant", "content": Escaped(answer)}
        is_kept = "reasoning_content" in reply
        return sampled | {"reasoning_content": Escaped(thought)} if is_kept else sampled

    def can_think(self, prompt: str) -> bool:
        """False if the template knows no thought, or closes one before the model can begin."""
        marks = self.template.marks
        prompts = (prompt, self._first_prompt)  # DeepSeek V3.1 closes none after a tool's result
        return marks is not None and not any(marks.closing in marks.cue(p) for p in prompts)

    def must_think(self, prompt: str) -> bool:
        """Whether the prompt opens a thought, or the template has no way to close one."""
        marks = self.template.marks
        return marks is not None and (marks.is_open(prompt) or marks.is_always_on)

    def ids(self, reply: Message, tools: list[ToolSchema], prompt: str) -> list[int]:
        """What the model should sample after `prompt`, with the token that ends its turn."""
        codec, calls = self.template.codec, ToolCall.all_in(reply)
        thought, answer = self.template.split(reply)
        if not isinstance(answer, str):
            raise ValueError("a reply cannot hold an image")
        if thought and not answer and not calls:
            raise ValueError("a reply has a thought, and no answer after it")
        ids = codec.encode(self._written(reply, tools, prompt), continues=True)
        ids = codec.through_first_end(ids, has_calls=bool(calls))
        if calls:
            written = unescaped(self.read(codec.decode_reply(ids).escaped, prompt).answer)
            self._require_calls(calls, written, tools)
        return ids

    def _require_calls(self, calls: list[ToolCall], answer: str, tools: list[ToolSchema]) -> None:
        """Raise unless the calls read back. Only names are compared, as values need a schema."""
        unlisted = [tool_schema(c.name, "", {}) for c in calls if c.name not in functions_of(tools)]
        format = self.template.tool_format
        found = format.parse(answer, [*tools, *unlisted], "")[1]
        meant, read = ([(c.name, set(c.arguments)) for c in each] for each in (calls, found))
        if read != meant:
            raise ValueError(
                f"a reply's {len(calls)} tool call(s) cannot be written in one turn and read back, "
                f"in the {format.name} format: {answer!r:.200}"
            )

    def _written(self, reply: Message, tools: list[ToolSchema], prompt: str) -> str:
        """What the model should write after `prompt`. It may run on past the end of the turn.

        That is the template's own text, unless the template drops a thought, or begins a reply
        otherwise than the prompt does.
        """
        marks, thought = self.template.marks, self.template.split(reply).thought
        if thought and not self.can_think(prompt):
            cause = "has thinking off (model.chat_template_kwargs)" if marks else "knows none"
            raise ValueError(f"a reply has a thought, and the chat template {cause}")
        first_cue, text = self._alone(reply, tools)
        if not marks:
            return text
        cue, found = marks.cue(prompt), marks.split(text)
        is_closed = marks.closing in text or not marks.is_open(prompt)
        has_thought = found.thought or not thought
        if cue == first_cue and text.startswith(cue) and is_closed and has_thought:
            return text[len(cue) :]
        return self._written_thought(reply, marks, prompt) + found.answer.lstrip()

    def prefill(self, begun: Message, tools: list[ToolSchema], prompt: str) -> str:
        """What follows `prompt` if the model is to go on with an unfinished message."""
        if "tool_calls" in begun or not isinstance(begun["content"], str):
            raise ValueError(
                "a last message of the assistant's is a prefill, so it can have no tool calls or "
                "images; a call must be followed by its result"
            )
        if not (key := next(filter(begun.get, ("content", "reasoning_content")), None)):
            return ""
        text = self._written(begun | {key: begun[key] + _PREFILL_END}, tools, prompt)
        return text.rpartition(_PREFILL_END)[0]

    def _whole(self, text: str, prompt: str, marks: ThoughtMarks) -> str:
        """The text with its opening mark, if that was the prompt's."""
        escape = self.template.codec.escape
        if text.lstrip().startswith(escape(marks.opening)):  # copied in pieces from the question
            for mark in (marks.opening, marks.closing):
                text = text.replace(escape(mark), mark)
        is_opened = marks.is_open(prompt) and not text.lstrip().startswith(marks.opening)
        return marks.cue(prompt).lstrip() + text if is_opened else text

    def _alone(self, reply: Message, tools: list[ToolSchema]) -> tuple[str, str]:
        """The cue of a first prompt, and the reply as the template writes it in the cue's place."""
        template = self.template
        asked = template.render([ASKED], tools).rpartition(QUESTION)[2]
        whole = template.render([ASKED, reply], tools, asks=False).partition(QUESTION)[2]
        cue = template.marks.cue(asked) if template.marks else ""
        # Some prompts end with words of their own, which the template leaves out of a whole turn.
        heads = (asked.removesuffix(cue), self._around_answer[0])
        if (head := next(filter(whole.startswith, heads), None)) is not None:
            return cue, whole[len(head) :]
        if "tool_calls" in reply:
            raise ValueError("the chat template does not write a tool call after its own prompt")
        return cue, template.escape_reply(template.split(reply).answer)

    def _written_thought(self, reply: Message, marks: ThoughtMarks, prompt: str) -> str:
        """The thought with its marks, less those that the prompt has. Data keeps its own blanks."""
        (thought, answer), content = self.template.split(reply), reply["content"]
        if not thought and not marks.is_open(prompt):
            return ""
        is_inline = content != answer and content.endswith(answer) and marks.closing in content
        if is_inline:
            block = self.template.escape_reply(content.removesuffix(answer).lstrip())
        else:
            block = marks.around(self.template.escape_part(thought))
        block = block.removeprefix(marks.opening)
        if not marks.is_open(prompt):
            return marks.opening + block
        return block.removeprefix(marks.cue(prompt).partition(marks.opening)[2])

    @cached_property
    def _first_prompt(self) -> str:
        return self.template.tried(ASKED)

    @cached_property
    def _around_answer(self) -> tuple[str, str]:
        """What the template writes between a question and its answer, and after the answer."""
        turn = self.template.tried(ASKED, ANSWERED).partition(QUESTION)[2]
        before, _, after = turn.partition(ANSWER)
        return before, after

    @cached_property
    def _footer(self) -> str:
        """Markup that the template puts between an answer and the token that ends the turn."""
        codec, after = self.template.codec, self._around_answer[1]
        ends = (after.find(codec.decode([end])) for end in codec.ends)
        footer = after[: min((at for at in ends if at >= 0), default=0)]
        return footer if footer.strip() else ""

    @cached_property
    def _takes_spelling(self) -> bool:
        """Whether a call as content gives the same prompts as the call does."""
        tools = [tool_schema("probe", "Probes.", {"type": "object", "properties": {}})]
        call = ToolCall("call_1", "probe", {})
        reply = {"role": "assistant", "content": "", "tool_calls": [call.as_json()]}

        def prompts(calling: Message) -> list[str]:
            rounds = [ASKED, calling, call.result(ANSWER), calling, call.result(ANSWER)]
            return [self.template.render(m, tools) for m in (rounds, [*rounds, ANSWERED, ASKED])]

        codec = self.template.codec
        try:
            prompt = self.template.render([ASKED], tools)
            text = codec.decode_reply(self.ids(reply, tools, prompt)).escaped
            spelled = Escaped(self.read(text, prompt).answer)
            return prompts(reply) == prompts({"role": "assistant", "content": spelled})
        except ValueError:  # such as a result that follows no call
            return False
