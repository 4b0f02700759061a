"""Finding the tool format of a chat template, by reading back what the template writes."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from jinja2 import TemplateError

from agentic_rl.agents.text import TextCodec
from agentic_rl.agents.tool_formats.base import ToolFormat
from agentic_rl.agents.tool_formats.harmony import Harmony
from agentic_rl.agents.tool_formats.json_calls import (
    DeepSeekV3,
    DeepSeekV31,
    Hermes,
    Llama,
    Mistral,
)
from agentic_rl.agents.tool_formats.tags import Tags
from agentic_rl.agents.tool_formats.xml_calls import DeepSeekDsml, Glm, QwenXml
from agentic_rl.core.episode import Message
from agentic_rl.core.tool_call import ToolCall, ToolSchema, tool_schema
from agentic_rl.errors import UserError

FORMATS: tuple[ToolFormat, ...] = (
    Hermes(),
    QwenXml(),
    Glm(),
    DeepSeekV3(),
    DeepSeekV31(),
    DeepSeekDsml(),
    Harmony(),
    Mistral(),
    Llama(),
    Tags(),
)

_QUESTION = {"role": "user", "content": "When is the tide high?"}
_DESCRIPTION, _UNUSED_PARAMETER = "Looks up a tide table", "in_local_time"
_TYPES = {"port": "string", "days": "integer", "moons": "array", _UNUSED_PARAMETER: "boolean"}
_TOOL = tool_schema(
    "tide_table",
    _DESCRIPTION,
    {
        "type": "object",
        "properties": {key: {"type": type, "description": "-"} for key, type in _TYPES.items()},
        "required": ["port"],
    },
)
_CALLS = [
    ToolCall("call_1", "tide_table", {"port": 'Dover "West"\nPier', "days": 2, "moons": ["new"]}),
    ToolCall("call_2", "tide_table", {"port": "Calais"}),
]
_RESULTS = ["High at noon", "High at dusk"]


def choose_format(name: str, codec: TextCodec) -> ToolFormat:
    """The format for `model.tool_format`, in the variant that the chat template bears out."""
    if name == Tags.name:
        return Tags()
    faults = []
    for format in _variants(name):
        if not (fault := _fault(format, codec)):
            return format
        faults.append(fault)
    if name == "auto":
        return Tags()
    raise UserError(
        f"model.tool_format is {name}, but {faults[0]}; "
        f"set it to auto, which takes {choose_format('auto', codec).name} for this model"
    )


def _variants(name: str) -> Iterator[ToolFormat]:
    for format in FORMATS:
        if name in ("auto", format.name) and not isinstance(format, Tags):
            for one_call_a_turn, as_text in itertools.product((False, True), repeat=2):
                yield replace(format, arguments_as_text=as_text, one_call_a_turn=one_call_a_turn)


def _fault(format: ToolFormat, codec: TextCodec) -> str | None:
    """Why the template does not have this format, if it does not."""
    try:
        if not _reads_back(format, codec):
            return "the chat template does not write a call in that format"
        return _lost_in_prompt(format, codec)
    except (TemplateError, TypeError, ValueError, UserError) as error:  # how templates refuse
        return f"the chat template fails on a tool call ({error})"


def _reads_back(format: ToolFormat, codec: TextCodec) -> bool:
    """Whether the parser finds the name and arguments of a call that the template wrote."""

    def after_question(*replies: Message) -> str:
        text = _render(codec, [_QUESTION, *replies], [_TOOL], asks=not replies)
        return text.partition(_QUESTION["content"])[2].strip()

    call, answer = _CALLS[0], _RESULTS[0]
    written = after_question(format.with_calls({"role": "assistant"}, [call]))
    usual_end = after_question({"role": "assistant", "content": answer}).partition(answer)[2]
    written = written.removeprefix(after_question())
    for end in (usual_end, *format.ends):
        written = written.removesuffix(end)
    _, found = format.parse(written, [_TOOL], "")
    return [replace(other, id=call.id) for other in found] == [call]


def _lost_in_prompt(format: ToolFormat, codec: TextCodec) -> str | None:
    """What the model would not read of a conversation with two parallel calls, if anything."""
    reply = {"role": "assistant", "content": "", "tool_calls": [c.as_json() for c in _CALLS]}
    messages: list[Message] = [_QUESTION, reply, *map(ToolCall.result, _CALLS, _RESULTS)]
    text = _render(codec, *format.prompt(messages, [_TOOL], codec.escape), asks=True)
    needed = {
        "a tool's schema": [_DESCRIPTION, _UNUSED_PARAMETER],
        "an earlier call": ["Dover", "Calais"],
        "a tool's result": _RESULTS,
    }
    lost = (what for what, words in needed.items() if not all(word in text for word in words))
    return next((f"the chat template leaves {what} out of the prompt" for what in lost), None)


def _render(codec: TextCodec, messages: list[Message], tools: list[ToolSchema], asks: bool) -> str:
    return codec.render(codec.escape(messages), tools, asks=asks)
