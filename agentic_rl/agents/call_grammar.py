"""The grammar of an answer that must call a tool.

The chat template writes a sample call, and that text is cut at the name and the arguments. So the
grammar has the template's own tags and blanks, in whichever variant of a format it uses.
"""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from agentic_rl.agents.lark import terminals, up_to
from agentic_rl.agents.spelling import Speller
from agentic_rl.agents.template import ASKED
from agentic_rl.agents.tool_formats.xml_calls import allowed_types
from agentic_rl.core.tool_call import ToolCall, tool_schema

_NAME, _ID, _KEY, _TEXT, _OTHER_KEY, _NUMBER = (
    *("NameProbe", "CallProbe", "KeyProbe", "TextProbe", "OtherProbe", "7391"),
)
_CALL = ToolCall(_ID, _NAME, {_KEY: _TEXT, _OTHER_KEY: int(_NUMBER)})
_TYPES = {_KEY: {"type": "string"}, _OTHER_KEY: {"type": "integer"}}
_TOOL = tool_schema(_NAME, "Probes.", {"type": "object", "properties": _TYPES})
_IN_JSON = re.compile(rf'\{{\s*"{_KEY}".*?{_NUMBER}\s*\}}', re.DOTALL)
_IN_TAGS = re.compile(
    rf"(?P<opening><[^<]*){_KEY}(?P<to_text>.*?){_TEXT}(?P<closing>.*?)"
    rf"(?P=opening){_OTHER_KEY}(?P<to_other>.*?){_NUMBER}(?P=closing)",
    re.DOTALL,
)
# A keyword that cannot be enforced is left to the tool, as it is when the model is free.
_GUIDANCE = {
    "item_separator": ", ?",
    "key_separator": ": ?",
    "whitespace_flexible": False,
    "lenient": True,
    "coerce_one_of": True,
}


class _Layout(NamedTuple):
    """The texts around the arguments. They hold `_NAME`, and may hold `_ID`."""

    head: str
    tail: str
    joint: str | None  # in place of one call's tail and the next one's head, if a turn has several
    tags: dict[str, str] | None  # the groups of `_IN_TAGS`, unless the arguments are JSON


@dataclass(frozen=True)
class CallGrammar:
    speller: Speller

    def rules(self, functions: list[dict[str, Any]], *, one_call: bool) -> str:
        """Lark's rules, of which `answer` is a call of one of these functions, or several."""
        layout, rules = self._layout, dict[str, str]()
        heads = [layout.head, *self.speller.template.tool_format.other_heads(_NAME)]
        first, later = [], []
        for n, function in enumerate(functions):
            name = self.speller.template.codec.escape(function["name"])
            tail = layout.tail.replace(_NAME, name)
            if self.speller.template.tool_format.bare_parameter(function):
                rules |= self._up_to(f"arguments{n}", tail)
                tail = ""
            else:
                rules |= self._arguments(f"arguments{n}", function.get("parameters") or {})
            starts = " | ".join(self._fixed(head.replace(_NAME, name)) for head in heads)
            rest = "rest" if layout.joint is not None and not one_call else self._fixed(tail)
            first.append(f"({starts}) arguments{n} {rest}")
            later.append(f"{self._fixed((layout.joint or '').replace(_NAME, name))} arguments{n}")
        if layout.joint is not None and not one_call:
            rules["rest"] = f"({' | '.join(later)})* {self._fixed(layout.tail)}"
        rules["answer"] = " | ".join(first)
        return "\n".join(f"{name}: {body}" for name, body in rules.items())

    def _arguments(self, rule: str, parameters: dict[str, Any]) -> dict[str, str]:
        if not (tags := self._layout.tags):
            closed = {"additionalProperties": False} if "properties" in parameters else {}
            return {rule: _json(closed | parameters | {"type": "object"})}
        rules, sequence = dict[str, str](), []
        for n, (key, schema) in enumerate(parameters.get("properties", {}).items()):
            value, opening = f"{rule}_{n}", tags["opening"] + self._escaped(key)
            schema = schema if isinstance(schema, dict) else {}
            types = allowed_types(schema, parameters)
            ways, closing = list[str](), self._fixed(tags["closing"])
            if "string" in types and (words := _words(schema)):
                texts = (opening + tags["to_text"] + self._escaped(word) for word in words)
                ways += (self._fixed(text + tags["closing"]) for text in texts)
            elif "string" in types:
                rules |= self._up_to(f"{value}_text", tags["closing"])
                ways.append(f"{self._fixed(opening + tags['to_text'])} {value}_text")
            # Where both are written alike, any text already covers the other types.
            if "string" not in types or (len(types) > 1 and tags["to_text"] != tags["to_other"]):
                shared = {k: parameters[k] for k in ("$defs", "definitions") if k in parameters}
                rules[f"{value}_json"] = _json(shared | schema)
                ways.append(f"{self._fixed(opening + tags['to_other'])} {value}_json {closing}")
            is_required = key in parameters.get("required", ())
            sequence.append(f"({' | '.join(ways)}){'' if is_required else '?'}")
        return rules | {
            rule: " ".join(sequence) or r'"\n"?'
        }  # as some templates leave a line empty

    def _up_to(self, rule: str, closing: str) -> dict[str, str]:
        """Rules for any text, and then `closing`."""
        codec, tag = self.speller.template.codec, closing.strip()
        first, *rest = terminals(codec, tag)
        blanks = terminals(codec, closing.partition(tag)[2])
        name, body = up_to(f"{rule}_free", first, before_token=bool(rest))
        return {name: body, rule: " ".join([f"{rule}_free", *rest, *blanks])}

    def _fixed(self, text: str) -> str:
        codec = self.speller.template.codec
        pieces = (" ".join(terminals(codec, piece)) for piece in text.split(_ID))
        return " /[a-zA-Z0-9]{9}/ ".join(pieces) or '""'

    def _escaped(self, text: str) -> str:
        return self.speller.template.codec.escape(text)

    @cached_property
    def _layout(self) -> _Layout:
        text = self._written([_CALL])
        if not (found := _IN_JSON.search(text) or _IN_TAGS.search(text)):
            name = self.speller.template.tool_format.name
            raise ValueError(f"a call cannot be forced in the {name} format: {text!r:.200}")
        head, tail = text[: found.start()], text[found.end() :]
        return _Layout(head, tail, self._joint(found.re), found.groupdict() or None)

    def _joint(self, arguments: re.Pattern[str]) -> str | None:
        if not self.speller.template.tool_format.has_parallel_calls:
            return None
        one, other = arguments.finditer(text := self._written([_CALL, _CALL]))
        return text[one.end() : other.start()]

    def _written(self, calls: list[ToolCall]) -> str:
        """The calls as the model would write them, after its thought."""
        speller, template = self.speller, self.speller.template
        reply = {"role": "assistant", "content": "", "tool_calls": [c.as_json() for c in calls]}
        prompt = template.render([ASKED], [_TOOL])
        text = speller.as_written(reply, prompt, [_TOOL])
        if template.tool_format.has_own_headers:
            return text
        return speller.read(text, prompt).answer.lstrip()


def _json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _GUIDANCE})}"


def _words(schema: dict[str, Any]) -> list[str]:
    """The strings among a schema's choices, if it lists them."""
    choices = [schema["const"]] if "const" in schema else schema.get("enum", [])
    return [choice for choice in choices if isinstance(choice, str)]
