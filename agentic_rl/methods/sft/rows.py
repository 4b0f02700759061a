"""From a row of SFT data to the conversation that it means."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from agentic_rl.agents.messages import as_parts, is_image, normalised_message
from agentic_rl.core.episode import Message, Task
from agentic_rl.core.templates import filled
from agentic_rl.core.tool_call import ToolSchema
from agentic_rl.errors import UserError
from agentic_rl.methods.sft.turns import (
    Entry,
    decoded,
    flag,
    given,
    holds_messages,
    is_blank,
    link_results,
    read_entries,
    read_tools,
)

_UNSUPPORTED = {
    ("video", "videos", "audio", "audios", "objects"): "the model takes only text and images",
    ("input_ids", "completion_mask", "assistant_masks", "loss_mask"): (
        "SFT makes its own tokens, and a reply is left out by its `weight`"
    ),
    ("response_format",): "the model would not see it",
}
_PREFERENCES = ("chosen", "rejected", "rejected_response", "rejected_messages")
_CONTEXT = ("input", "context", "reasoning", "reasoning_content", "thinking")
_TAG = "<image>"
_DEFAULT_TEMPLATES = ("{prompt}", "{completion}")
_CONVERSATIONS = ("messages", "conversations", "conversation")
_PAIRS = (  # the columns of a question and its reply; the first pair that a row has counts
    ("prompt", "completion"),
    ("query", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "response"),
    ("input", "output"),
)
_COLUMN = re.compile(r"\{([^{}]+)\}")


def refuse_unsupported(row: Task, messages: list[Message]) -> None:
    """Raise for what no form of row can have."""
    for columns, cause in _UNSUPPORTED.items():
        for column in given(row, *columns):
            raise ValueError(f"it has `{column}`, and {cause}; remove the column")
    for column, weight in given(row, "weight", "sample_weight", "loss_scale", "loss").items():
        if str(weight).lower() not in ("1", "1.0", "true"):
            raise ValueError(f"`{column}` is {weight!r:.40}, and SFT weighs all rows alike")
    if (choice := row.get("tool_choice")) and choice != "auto":
        raise ValueError(f"`tool_choice` is {choice!r:.40}, which the model would not see")
    for column, allowed in given(row, "parallel_tool_calls").items():
        if not flag(allowed, column) and any(len(m.get("tool_calls", ())) > 1 for m in messages):
            raise ValueError(f"`{column}` is false, and a reply has several calls")


def refuse_other_objectives(row: Task) -> None:
    """Raise if the row is for preference training, where its reply may be one to avoid."""
    for column in given(row, *_PREFERENCES):
        raise ValueError(
            f"`{column}` is for preference training. Remove the column, or name the reply to learn "
            "in sft.completion"
        )
    for column, label in given(row, "label", "kto_tag").items():
        if str(label).lower() in ("false", "0", "0.0"):
            raise ValueError(
                f"`{column}` is {label}, which marks a reply to avoid; remove the row or the column"
            )


def refuse_unread_context(row: Task, messages: list[Message]) -> None:
    """Raise if a question and reply leave out a column that seems to belong to them."""
    text = "\n".join(f"{m.get('reasoning_content', '')}\n{m['content']}" for m in messages)
    for column, value in given(row, *_CONTEXT).items():
        if isinstance(value, str) and value.strip() not in text:
            raise ValueError(
                f"`{column}` would not reach the model. Name it in sft.prompt or sft.completion, "
                "or remove the column"
            )


def place_images(messages: list[Message], images: list[Any]) -> None:
    """Each takes the place of an `<image>` tag or of an image part that has no source.

    With no such mark they all go before the first question, as in TRL.
    """
    parts = [list(_split(message["content"])) for message in messages]
    marks = [part for own in parts for part in own if _is_mark(part)]
    if not marks and (first := next((i for i, m in enumerate(messages) if _is_user(m)), -1)) >= 0:
        marks = [{"type": "image"} for _ in images]
        parts[first][:0] = marks
    if len(marks) != len(images):
        raise ValueError(f"it has {len(images)} image(s), and its messages mark {len(marks)}")
    for mark, image in zip(marks, images, strict=True):
        mark["image"] = image
    for message, own in zip(messages, parts, strict=True):
        if any(map(is_image, own)):
            message["content"] = own


def _split(content: str | list[Any]) -> Iterator[dict[str, Any]]:
    for part in as_parts(content):
        if is_image(part):
            yield dict(part)
            continue
        for index, text in enumerate(part["text"].split(_TAG)):
            yield from [{"type": "image"}] if index else ()
            yield from as_parts(text) if text else ()


def _is_mark(part: dict[str, Any]) -> bool:
    return is_image(part) and given(part, *part).keys() <= {"type", "index"}


def _is_user(message: Message) -> bool:
    return message["role"] == "user"


@dataclass(frozen=True)
class Conversation:
    """A row's meaning. A lone assistant message is plain text, which gets no chat template."""

    messages: list[Message]
    learned: list[int]  # indices into `messages`
    tools: list[ToolSchema] = field(default_factory=list)
    template_options: dict[str, Any] = field(default_factory=dict)

    @property
    def is_plain_text(self) -> bool:
        return len(self.messages) == 1


def conversation(row: Task, prompt: str, completion: str, place: str) -> Conversation:
    """What the row means, given the templates `sft.prompt` and `sft.completion`."""
    try:
        return _conversation(row, (prompt, completion))
    except (ValueError, UserError) as error:
        raise UserError(f"{place}: {error}") from error


def _conversation(row: Task, templates: tuple[str, str]) -> Conversation:
    if templates != _DEFAULT_TEMPLATES and is_blank(row.get("messages")):
        entries = _from_templates(row, *templates)
        named = {name.casefold() for text in templates for name in _COLUMN.findall(text)}
        row = type(row)({key: value for key, value in row.items() if key.casefold() not in named})
        entries = _history(row) + entries
    else:
        refuse_other_objectives(row)
        entries = _from_list(row) or _from_pair(row) or _from_text(row)
    entries = _system(row, entries) + entries
    messages = [entry.message for entry in entries]
    refuse_unsupported(row, messages)
    link_results(messages)
    for column, cell in given(row, "images", "image").items():
        images = decoded(cell, column) if isinstance(cell, str) and cell[0] == "[" else cell
        if not is_blank(images):
            place_images(messages, images if isinstance(images, list) else [images])
    tools = [t for k, v in given(row, "tools", "functions").items() for t in read_tools(v, k)]
    if len(messages) == 1 and (tools or not _is_only_text(messages[0])):
        raise ValueError("a row with no question can only be plain text")
    return Conversation(messages, _learned(entries), tools, _template_options(row))


def _from_list(row: Task) -> list[Entry]:
    lists = {key: read_entries(value, key) for key, value in given(row, *_CONVERSATIONS).items()}
    if not lists:
        return []
    if holds_messages(row.get("completion")):
        lists["completion"] = _from_templates(row, *_DEFAULT_TEMPLATES)
    meanings = [[(e.message, e.is_learned) for e in entries] for entries in lists.values()]
    if any(meaning != meanings[0] for meaning in meanings):
        raise ValueError(f"`{'` and `'.join(lists)}` disagree; keep one of them")
    for column in given(row, "history"):
        raise ValueError(f"`{column}` would not reach the model; make it the first messages")
    entries = next(iter(lists.values()))
    if entries and entries[-1].message["role"] != "assistant":
        for column in given(row, *(reply for _, reply in _PAIRS)):
            raise ValueError(f"`{column}` would not be learned; make it the last message")
    return entries


def _from_pair(row: Task) -> list[Entry]:
    for question, reply in _PAIRS:
        if row.get(question) is not None and row.get(reply) is not None:
            # Alpaca's question is its instruction and its input.
            asked = given(row, question, *(["input"] if question == "instruction" else []))
            prompt = "\n".join(f"{{{column}}}" for column in asked or [question])
            entries = _history(row) + _from_templates(row, prompt, f"{{{reply}}}")
            refuse_unread_context(row, [entry.message for entry in entries])
            return entries
    return []


def _from_text(row: Task) -> list[Entry]:
    halves = given(row, *(column for pair in _PAIRS for column in pair), *_CONVERSATIONS)
    if halves or not isinstance(text := row.get("text"), str) or not text:
        raise ValueError(
            "it needs `messages`, `conversations`, `prompt` and `completion`, or `text`, and has "
            f"{', '.join(given(row, *row)):.200}. Name others in sft.prompt and sft.completion"
        )
    return [Entry({"role": "assistant", "content": text}, "text")]


def _from_templates(row: Task, prompt: str, completion: str) -> list[Entry]:
    asked = _side(row, prompt, "user", "sft.prompt")
    for entry in asked:
        entry.weight = entry.weight or False  # earlier replies in a prompt are only its context
    return asked + _side(row, completion, "assistant", "sft.completion")


def _side(row: Task, template: str, role: str, key: str) -> list[Entry]:
    """The messages of the one column that the template names, or else one message of its text."""
    for column in _COLUMN.findall(template):
        value = row.get(column)
        if isinstance(value, float) and is_blank(value):
            raise ValueError(f"`{column}` is NaN, which marks a missing value")
        if not holds_messages(value) and not _holds_parts(value):
            continue
        if template != f"{{{column}}}":
            raise ValueError(f"`{column}` is not text, so {key} can only be {{{column}}}")
        is_content = _holds_parts(value)
        return read_entries([{"role": role, "content": value}] if is_content else value, column)
    return [Entry({"role": role, "content": filled(template, row, key)}, key)]


def _holds_parts(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and first.get("type") in ("text", "image", "image_url")


def _history(row: Task) -> list[Entry]:
    """Earlier pairs of a question and a reply. ms-swift and LLaMA-Factory learn these too."""
    history = decoded(given(row, "history").get("history", []), "history")
    if not isinstance(history, list):
        raise ValueError(f"history must be a list of pairs, not {history!r:.80}")
    pairs = [
        {"user": item[0], "assistant": item[1]}
        if isinstance(item, list) and len(item) == 2
        else item
        for item in history
    ]
    return read_entries(pairs, "history")


def _system(row: Task, entries: list[Entry]) -> list[Entry]:
    """The message of a `system` column, unless the conversation repeats it."""
    found = entries[0].message if entries[0].message["role"] == "system" else None
    added = []
    for column, text in given(row, "system", "system_prompt").items():
        message = normalised_message({"role": "system", "content": text}, column)
        if found and found != message:
            raise ValueError(f"`{column}` disagrees with the row's other system message")
        added += [] if found else [Entry(message, column)]
        found = message
    return added


def _learned(entries: list[Entry]) -> list[int]:
    for earlier, later in pairwise(entries):
        if earlier.message["role"] == later.message["role"] == "assistant":
            raise ValueError(f"{earlier.place} and {later.place} are both replies; join them")
    if len(entries) > 1 and entries[0].is_learned:
        raise ValueError(
            f'{entries[0].place} is a reply to nothing. Give it "weight": 0, or put a message first'
        )
    if not (learned := [index for index, entry in enumerate(entries) if entry.is_learned]):
        raise ValueError("it has no reply of the assistant's to learn")
    return learned


def _is_only_text(message: Message) -> bool:
    return message.keys() == {"role", "content"} and isinstance(message["content"], str)


def _template_options(row: Task) -> dict[str, Any]:
    column = "chat_template_kwargs"
    if not isinstance(options := decoded(given(row, column).get(column, {}), column), dict):
        raise ValueError(f"{column} must be an object, not {options!r:.80}")
    switches = {key: flag(value, key) for key, value in given(row, "enable_thinking").items()}
    return switches | {key: value for key, value in options.items() if value is not None}
