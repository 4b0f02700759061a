"""The tests that a model's tokenizer and chat template must pass. They need no weights."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from os.path import commonprefix

from agentic_rl.agents.dialogue import Reply
from agentic_rl.agents.messages import normalised
from agentic_rl.agents.policy import Policy
from agentic_rl.agents.template import ChatTemplate
from agentic_rl.agents.text import TextCodec, unescaped
from agentic_rl.agents.tool_formats.choice import choose_format
from agentic_rl.core.episode import Message
from agentic_rl.core.sampling import Sample, SampleRequest, SamplingSettings
from agentic_rl.core.tool_call import ToolCall, tool_schema
from agentic_rl.errors import UserError

_TEXT = 'What is "12.5%" of x_1 , in 中文 and é 🙂?\n\n    if a < b: pass\tDone .'
_RULES = ("You advise sailors.", "Give times as words.")
_QUESTION = ("When is the tide high in Dover?", "I leave in 2 days.")
_RESULT, _FOLLOW_UP = "High at noon", "And when is it low?"
_THOUGHTS = ("The table will say.", "It has one time.", "That comes six hours later.")
_ANSWERS = ("", "It is high at midday.", "It is low at six.")
_CALL = ToolCall("call_1", "tide_table", {"port": "Dover Pier", "days": 2})
_PROPERTIES = {
    "port": {"type": "string", "description": "Its name"},
    "days": {"type": "integer", "description": "From today"},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["port", "days"]}
TOOLS = [tool_schema(_CALL.name, "Looks up the tides.", _PARAMETERS)]


@dataclass(frozen=True)
class Conformance:
    """What a template that passed was seen to do."""

    tool_format: str
    thinks: bool | None  # False if its arguments turn thinking off, and None if it knows no thought
    rows: int  # that the three turns are trained in
    encodes_alike: bool  # whether a turn's ids are those of its whole prompt, encoded at once
    messages: list[Message]
    prompts: list[str]


def prove_tokenizer(codec: TextCodec) -> None:
    """Raise a UserError unless text becomes ids and then the same text, and forges no token."""
    for continues in (False, True):
        if (back := codec.decode(codec.encode(_TEXT, continues=continues))).strip() != _TEXT:
            raise UserError(f"the model's tokenizer loses text: {_TEXT!r} comes back as {back!r}")
    markup = {id: token.content for id, token in codec.markup.items() if len(token.content) > 1}
    ids = codec.encode(codec.escape(" ".join(markup.values())), continues=False)
    if forged := [markup[id] for id in ids if id in markup]:
        raise UserError(f"the model's tokenizer makes its token {forged[0]} out of plain text")


def prove_template(codec: TextCodec, tool_format_name: str) -> None:
    """Raise a UserError unless a question survives the template, and the tool format fits it."""
    with _refusing():
        text = ChatTemplate(codec).render([{"role": "user", "content": _TEXT}], [])
    if tool_format_name != "auto":
        choose_format(tool_format_name, codec)
    if _TEXT not in (read := codec.decode(codec.encode(text, continues=False))):
        raise UserError(
            f"the model's chat template and tokenizer change a question: for {_TEXT!r}, "
            f"the model would read {read[-240:]!r}"
        )


async def try_conversation(policy: Policy) -> Conformance:
    """Drive three turns with system messages, parts, thoughts and a tool, or raise a UserError.

    A scripted model writes each reply as the template would.
    """
    prove_tokenizer(policy.codec)
    prove_template(policy.codec, policy.tool_format_name)
    with _refusing():
        return await _Conversation(policy).run()


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UserError(f"{error}; model.chat_template can name another template") from error


class _Conversation:
    """The scripted conversation of `try_conversation`. It is also its own sampler."""

    def __init__(self, policy: Policy) -> None:
        self._policy = replace(policy, sampler=self, context_tokens=sys.maxsize, vision=None)
        self._codec, self._template = policy.codec, self._policy.template
        self._dialogue = self._policy.dialogue(0, 0)
        self._messages: list[Message] = [
            {"role": "system", "content": _RULES[0]},
            {"role": "developer", "content": _RULES[1]},
            {"role": "user", "content": [{"type": "text", "text": text} for text in _QUESTION]},
        ]
        self._said = [*_RULES, *_QUESTION, _CALL.name]  # what the next prompt must hold
        self._reply_ids: list[int] = []
        self._prompts: list[list[int]] = []

    async def run(self) -> Conformance:
        thinks = self._policy.speller.can_think(self._rendered())
        thoughts = _THOUGHTS if thinks else ("", "", "")
        reply = await self._turn(Reply(_ANSWERS[0], "stop", (_CALL,), thoughts[0]))
        self._messages.append(reply.tool_calls[0].result(_RESULT))
        self._said += [_CALL.arguments["port"], _RESULT]
        await self._turn(Reply(_ANSWERS[1], "stop", (), thoughts[1]))
        self._messages.append({"role": "user", "content": _FOLLOW_UP})
        self._said += [_ANSWERS[1], _FOLLOW_UP]
        at_once = self._codec.encode(self._rendered(), continues=False)
        await self._turn(Reply(_ANSWERS[2], "stop", (), thoughts[2]))
        turns = self._dialogue.recording.turns
        return Conformance(
            self._template.tool_format.name,
            thinks if self._template.marks else None,
            len(turns) - len({turn.parent for turn in turns} - {None}),
            at_once == self._prompts[-1],
            self._messages,
            list(map(self._codec.decode, self._prompts)),
        )

    async def sample(self, request: SampleRequest) -> Sample:
        self._prompts.append(request.prompt_ids)
        return Sample(self._reply_ids, [0.0] * len(self._reply_ids), "stop", version=0)

    async def _turn(self, meant: Reply) -> Reply:
        rendered = self._rendered()
        self._reply_ids = self._policy.speller.ids(meant.message, TOOLS, rendered)
        settings = SamplingSettings(len(self._reply_ids))
        reply = (await self._dialogue.reply(self._messages, TOOLS, settings)).reply
        read = self._codec.decode(self._prompts[-1])
        if lost := next((text for text in self._said if text not in read), None):
            raise ValueError(f"the chat template leaves {lost!r} out of a conversation's prompt")
        # Some tokenizers' added tokens take in the blanks beside them.
        seen, own = ("".join(text.split()) for text in (read, unescaped(rendered)))
        if seen != own:
            start = max(len(commonprefix([seen, own])) - 20, 0)  # noqa: RUF071 (not paths)
            raise ValueError(
                f"the model would read {seen[start:]!r:.120}, where its chat template has "
                f"{own[start:]!r:.120} (blanks aside)"
            )
        if _meaning(reply) != _meaning(meant):
            raise ValueError(
                f"the chat template writes a reply as {reply.raw_text!r}, which is read back as "
                f"{_meaning(reply)}, not {_meaning(meant)}"
            )
        self._messages.append(reply.message)
        return reply

    def _rendered(self) -> str:
        """The template's own prompt, in which no reply is replaced by the text that was sampled."""
        return self._template.render(normalised(self._messages), TOOLS)


def _meaning(reply: Reply) -> dict[str, object]:
    calls = [call.error or (call.name, call.arguments) for call in reply.tool_calls]
    return {"thought": reply.reasoning, "answer": reply.text.strip(), "calls": calls}
