"""A call's schema: from what the agent gives, to the grammar of a reply or an API's field."""

import json
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from agentic_rl.agents.lark import terminals, up_to
from agentic_rl.agents.spelling import Speller
from agentic_rl.agents.template import ANSWER, ANSWERED, THOUGHT
from agentic_rl.agents.thinking import ThoughtChannel
from agentic_rl.core.sampling import Constraint, SamplingSettings

Schema = dict[str, Any] | type[BaseModel]
ANY_OBJECT = {"type": "object"}
_LEXEMES = "BLANKS: /[ \\n]{1,4}/\nTEXT: /(?s:.+)/"


def with_schema(settings: SamplingSettings, schema: Schema | None) -> SamplingSettings:
    """The settings for a reply that fits the schema. It ends when its JSON does, however short."""
    if schema is None:
        return settings
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        schema = _closed(schema.model_json_schema())
    if not isinstance(schema, dict):
        raise TypeError(
            f"schema must be a JSON Schema as a dict, or a pydantic model class, not {schema!r:.80}"
        )
    try:
        text = json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the schema is not JSON: {error}") from error
    return replace(settings, min_new_tokens=0, constraint=Constraint(text))


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """A class's schema without the further keys that pydantic would only ignore."""
    for model in (schema, *schema.get("$defs", {}).values()):
        if "properties" in model:
            model.setdefault("additionalProperties", False)
    return schema


def response_format(constraint: Constraint) -> dict[str, Any]:
    """The field that asks OpenAI's API for such a reply."""
    if (schema := json.loads(constraint.schema)) == ANY_OBJECT:
        return {"type": "json_object"}
    strict = {"strict": True} if schema.get("type") == "object" and _is_strict(schema) else {}
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema, **strict}}


def _is_strict(node: Any) -> bool:
    """OpenAI enforces a schema only if it is marked, and refuses the mark on an open object."""
    if not isinstance(node, dict):
        return not isinstance(node, list) or all(map(_is_strict, node))
    is_closed = node.get("type") != "object" or (
        node.get("additionalProperties") is False
        and all(key in node.get("required", ()) for key in node.get("properties", ()))
    )
    return is_closed and _is_strict(list(node.values()))


def framed(
    answer: Constraint, speller: Speller, prompt: str, prefill: str, *, has_header: bool = False
) -> Constraint:
    """The constraint for a reply to this prompt. A ValueError says why none can be sampled.

    `answer` has a schema, or rules as its frame. With `has_header`, those begin with a channel's.
    """
    codec = speller.template.codec
    begun = tuple(codec.encode(prefill, continues=True)) if prefill else ()
    frame = "\n".join(filter(None, (_frame(speller, prompt, has_header), answer.frame)))
    constraint = Constraint(answer.schema, frame, begun)
    codec.grammars.matcher(constraint)
    return constraint


def _frame(speller: Speller, prompt: str, has_header: bool) -> str:
    """A Lark grammar for all that the model writes around its answer, as its template has it."""
    codec, marks = speller.template.codec, speller.template.marks
    before, _, after = speller.as_written(ANSWERED, prompt).partition(ANSWER)
    ends = ",".join(map(str, sorted(codec.ends)))
    tail = " ".join([_blanks(after), *terminals(codec, after.strip()), f"<[{ends}]>"])
    if not marks or not (marks.is_open(prompt) or speller.can_think(prompt)):
        return f"start: {_blanks(before)} answer {tail}\n{_LEXEMES}"
    if isinstance(marks, ThoughtChannel):
        whole = speller.as_written(ANSWERED | {"reasoning_content": THOUGHT}, prompt)
        around = whole.partition(ANSWER)[0].removesuffix(before if has_header else "")
        opening, closing = (terminals(codec, text) for text in around.split(THOUGHT))
        header = '""' if has_header else " ".join(terminals(codec, before))
        lead = f"({' '.join(opening)} thought | {header})"
    else:
        opening, closing = terminals(codec, marks.opening), terminals(codec, marks.closing)
        optional = f"{_blanks(before)} ({' '.join(opening)} thought BLANKS?)?"
        lead = "thought BLANKS?" if marks.is_open(prompt) else optional
    first, *rest = closing
    free = ": ".join(up_to("free", first))
    return f"start: {lead} answer {tail}\nthought: free {' '.join(rest)}\n{free}\n{_LEXEMES}"


def _blanks(text: str) -> str:
    return "BLANKS?" if text[:1].isspace() else ""
