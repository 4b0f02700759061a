# ruff: noqa: RUF001
import json
from typing import Any, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from agentic_rl.agents.tool_formats.choice import FORMATS
from agentic_rl.agents.tool_formats.harmony import split_channels
from agentic_rl.agents.tool_formats.xml_calls import read_value
from agentic_rl.tools.tool import as_tool


def add(a: int, b: int = 0) -> int: ...
def say(text: str) -> str: ...


TOOLS = [as_tool(add).schema, as_tool(say).schema]
BY_CLASS = {type(format).__name__: format for format in FORMATS}
ADD = '{"name": "add", "arguments": {"a": 1}}'
V3 = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
# A call of `say`, in which $JSON stands for its arguments and $TEXT for its text.
SAY = {
    "Hermes": '<tool_call>\n{"name": "say", "arguments": $JSON}\n</tool_call>',
    "Llama": '<|python_tag|>{"name": "say", "parameters": $JSON}',
    "Mistral": "[TOOL_CALLS]say[ARGS]$JSON",
    "DeepSeekV3": V3.format("function<｜tool▁sep｜>say\n```json\n$JSON\n```"),
    "DeepSeekV31": V3.format("say<｜tool▁sep｜>$JSON"),
    "Harmony": "<|channel|>commentary to=functions.say <|constrain|>json<|message|>$JSON",
    "QwenXml": "<tool_call>\n<function=say>\n<parameter=text>\n$TEXT\n</parameter>\n"
    "</function>\n</tool_call>",
    "Glm": "<tool_call>say\n<arg_key>text</arg_key>\n<arg_value>$TEXT</arg_value>\n</tool_call>",
    "DeepSeekDsml": '<｜DSML｜function_calls>\n<｜DSML｜invoke name="say">\n'
    '<｜DSML｜parameter name="text" string="true">$TEXT</｜DSML｜parameter>\n'
    "</｜DSML｜invoke>\n</｜DSML｜function_calls>",
}


def said(format, text):
    arguments = json.dumps({"text": text}, ensure_ascii=False)
    return SAY[format].replace("$TEXT", text).replace("$JSON", arguments)


def parse(format, text):
    return BY_CLASS[format].parse(text, TOOLS, "id")


def qwen(body):
    return f"<tool_call><function=add>{body}</function></tool_call>"


@pytest.mark.parametrize(
    ("format", "text", "content", "calls"),
    [
        ("Hermes", " no call ", " no call ", []),
        ("Hermes", f"So\n<tool_call>\n{ADD}\n</tool_call><tool_call>{ADD}", "So", [{"a": 1}] * 2),
        ("Hermes", f"<think><tool_call>{ADD}</tool_call></think>a", None, []),
        ("Hermes", f"<think><tool_call>{ADD}</tool_call>", None, []),
        ("Hermes", f"<think>a</think><tool_call>{ADD}", "<think>a</think>", [{"a": 1}]),
        ("Hermes", said("Hermes", "a\nb").replace("\\n", "\n"), "", [{"text": "a\nb"}]),
        ("Llama", '{"type": "function", "name": "add", "parameters": {}}', "", [{}]),
        ("Llama", f"{ADD}; {ADD};\n", "", [{"a": 1}] * 2),
        ("Llama", '{"name": "an answer in JSON"}', None, []),
        ("Mistral", f"So[TOOL_CALLS] [{ADD}, {ADD}]", "So", [{"a": 1}] * 2),
        ("Mistral", '[TOOL_CALLS]add[CALL_ID]a1b2c3d4e[ARGS]{"a": 1}', "", [{"a": 1}]),
        (
            "Harmony",
            ' to=functions.add<|channel|>commentary json<|message|>{"a":1}',
            "",
            [{"a": 1}],
        ),
        ("Harmony", '<|channel|>analysis to=functions.add<|message|>{"a":1}', "", [{"a": 1}]),
        ("Harmony", "to=5", None, []),
        ("QwenXml", "<function=add><parameter=a>1</parameter></function>", "", [{"a": 1}]),
        ("QwenXml", f"So\n{qwen('')}\n{qwen('')}", "So", [{}, {}]),
        ("QwenXml", "<function>An answer in XML</function>", None, []),
        ("Glm", "<tool_call>add</tool_call>", "", [{}]),
        ("Tags", "Hm <say>1 < 2</say>.", "Hm", [{"text": "1 < 2"}]),
        ("Tags", '<add>{"a": 1}</add>', "", [{"a": 1}]),
        ("Tags", "<say></think></say>", "", [{"text": "</think>"}]),
        ("Tags", "<b>bold</b>", None, []),
    ],
)
def test_calls_are_found(format, text, content, calls):
    rest, found = parse(format, text)
    assert rest == (text if content is None else content)
    assert [(call.arguments, call.error) for call in found] == [(call, None) for call in calls]
    assert len({call.id for call in found}) == len(calls)


@pytest.mark.parametrize("format", SAY)
def test_a_value_comes_back_exactly_even_if_it_holds_the_markers(format):
    closers = "</tool_call> </parameter> </arg_value> </｜DSML｜parameter> </think> <|end|> ``` ; ."
    plain = ["", " a\n", "\n\n  b\n\n", "007", "true", '"a"', "\\", "é 中"]
    for text in [*plain, closers, "<tool_call>", said(format, "quoted"), f"a {said(format, '')} b"]:
        rest, [call] = parse(format, "So " + said(format, text))
        assert (rest, call.name, call.arguments, call.error) == ("So", "say", {"text": text}, None)


@pytest.mark.parametrize("format", SAY)
def test_a_call_that_is_cut_off_is_malformed_and_is_never_text(format):
    whole = said(format, "hello")
    for end in range(whole.index("say") + 3, len(whole)):
        _, calls = parse(format, whole[:end])
        assert calls, whole[:end]
        assert all(call.error or call.arguments == {"text": "hello"} for call in calls), whole[:end]


@pytest.mark.parametrize(
    ("format", "text", "error"),
    [
        ("Hermes", "<tool_call>{'name': 1}</tool_call>", "not valid JSON"),
        ("Hermes", "<tool_call>" + "[" * 10**5, "nested too deeply"),
        ("Hermes", '<tool_call>{"name": "add", "arguments": {"a": NaN}}', "not valid JSON"),
        ("Hermes", "<tool_call>[]</tool_call>", 'with a "name"'),
        ("Hermes", '<tool_call>{"name": "rm"}</tool_call>', "no tool rm; use add or say"),
        ("Hermes", '<tool_call>{"name": "add", "args": {"a": 1}}', '"args" outside its arguments'),
        ("Hermes", f"{ADD}</tool_call>", "</tool_call> stands outside a call"),
        ("Llama", '{"name": "add", "parameters": [1]}', "must be a JSON object"),
        ("Llama", '{"name": "add", "param', "not valid JSON"),
        ("Llama", f"I will call {ADD}", "must be the whole reply"),
        ("Llama", "<|python_tag|>", "not valid JSON"),
        ("Mistral", "[TOOL_CALLS][]", "is empty"),
        ("Mistral", 'add[ARGS]{"a": 1}', "stands outside a call"),
        ("DeepSeekV3", "<｜tool▁calls▁begin｜>", "stands outside a call"),
        ("DeepSeekV3", said("DeepSeekV31", "a"), "not written as the system message shows"),
        ("Harmony", "<|channel|>commentary json<|message|>{}", "must be addressed"),
        ("Harmony", "<|channel|>analysis to=browser.open<|message|>{}", "no tool browser.open"),
        ("QwenXml", f"<tool_call>{ADD}</tool_call>", "must have the form"),
        ("QwenXml", qwen("<parameter=a>one</parameter>"), "value of a is not valid JSON"),
        ("QwenXml", qwen("<parameter=a>1</parameter>" * 2), "a is given twice"),
        ("QwenXml", qwen("<parameter=a>1<parameter=b>2</parameter>"), "a is not closed"),
        ("QwenXml", "<function=say><parameter=text>a" + said("QwenXml", "b"), "have the form"),
        ("QwenXml", said("QwenXml", "a</parameter></function></tool_call>b"), "outside a call"),
        ("Glm", f"<tool_call>{ADD}</tool_call>", "must have the form"),
        ("Glm", "<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value>", "have the form"),
        ("DeepSeekDsml", said("DeepSeekDsml", "a").replace("true", "false"), "not valid JSON"),
        ("Tags", "<add>1, 2</add>", "not valid JSON"),
        ("Tags", "<say>open", "must end with </say>"),
        ("Tags", "<say text='a'></say>", "must begin with <say>"),
        ("Tags", "<think>I could <say>a</say>", "end your reasoning"),
        ("Tags", "<think>I could `<say>a</say>`", "end your reasoning"),  # >` is one token
    ],
    ids=lambda value: value[:30],
)
def test_a_malformed_call_says_why(format, text, error):
    [call] = parse(format, text)[1]
    assert error in call.error


@pytest.mark.parametrize("format", ["Hermes", "QwenXml", "Glm"])
def test_a_malformed_call_does_not_hide_the_next(format):
    broken, whole = parse(format, "<tool_call>?!< </tool_call>" + said(format, "a"))[1]
    assert broken.error
    assert (whole.arguments, whole.error) == ({"text": "a"}, None)


def pieces(format):
    """The format's call, cut before each marker."""
    call = said(format, "a") if format in SAY else '<say>a</say><add>{"a": 1}</add>'
    cut = call.replace("<", "\0<").replace("[", "\0[").replace("{", "\0{").split("\0")
    return [*filter(None, cut), '"', "'", "\\", "\n", "<think>", "</think>", "<|start|>", "to="]


@pytest.mark.parametrize("format", BY_CLASS)
@settings(max_examples=40)
@given(st.data())
def test_no_reply_makes_a_parser_raise(format, data):
    text = "".join(data.draw(st.lists(st.sampled_from(pieces(format)))))
    rest, calls = parse(format, text)
    assert calls or rest == text
    json.dumps([call.as_json() for call in calls], ensure_ascii=False).encode()


class Point(BaseModel):
    x: int


def typed(
    text: str,
    count: int,
    share: float,
    flag: bool,
    words: list[str],
    point: Point,
    maybe: str | None,
    either: int | str,
    choice: Literal["1", "2"],
    anything: Any,
): ...


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("text", "12", "12"),
        ("text", "null", "null"),
        ("count", " -12 ", -12),
        ("share", "1e-05", 0.00001),
        ("flag", "true", True),
        ("flag", "False", False),
        ("words", '["a", "None"]', ["a", "None"]),
        ("words", """['True', "it's", 'a\\n', None]""", ["True", "it's", "a\n", None]),
        ("point", "{'x': 1}", {"x": 1}),
        ("maybe", "None", None),
        ("maybe", "12", "12"),
        ("maybe", '"a"', '"a"'),
        ("either", "12", 12),
        ("either", "true", "true"),
        ("choice", "1", "1"),
        ("anything", "[1]", [1]),
        ("anything", "it's", "it's"),
        ("undeclared", "1", 1),
    ],
)
def test_a_value_gets_its_type_from_the_schema(key, text, value):
    assert repr(read_value(text, key, as_tool(typed).parameters)) == repr(value)


@pytest.mark.parametrize("text", ["", "1 + 1", "NaN", "1e999", "{1, 2}", "['a]", "[" * 10**5])
def test_a_value_that_is_no_json_is_an_error(text):
    with pytest.raises(ValueError):  # noqa: PT011
        read_value(text, "words", as_tool(typed).parameters)


def test_a_schema_may_refer_to_itself():
    loop = {"anyOf": [{"$ref": "#/$defs/loop"}, {"type": "string"}]}
    assert read_value("1", "a", {"properties": {"a": loop}, "$defs": {"loop": loop}}) == "1"


THOUGHT, NEXT = "<|channel|>analysis<|message|>Hm.", "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("raw", "thought", "text", "calls"),
    [
        (f"{THOUGHT}{NEXT}<|channel|>final<|message|>7", "Hm.", "7", 0),
        ("<|channel|>final<|message|>to=functions", "", "to=functions", 0),
        (THOUGHT, "Hm.", "", 0),
        (f"{THOUGHT}{NEXT}<|channel|>fin", "Hm.", "", 0),
        (f"{THOUGHT} to=functions.say", "Hm. to=functions.say", "", 0),
        (THOUGHT + NEXT + said("Harmony", "a"), "Hm.", "", 1),
        (f"<|channel|>commentary<|message|>Wait.{NEXT}{said('Harmony', 'a')}", "", "Wait.", 1),
        ("No markup", "", "No markup", 0),
    ],
)
def test_harmony_has_thought_answer_and_calls_on_channels(raw, thought, text, calls):
    reasoning, answer = split_channels(raw)
    rest, found = parse("Harmony", answer)
    assert (reasoning, rest) == (thought, text)
    assert [(call.arguments, call.error) for call in found] == [({"text": "a"}, None)] * calls


@pytest.mark.slow
@pytest.mark.parametrize("format", SAY)
def test_a_reply_that_repeats_one_piece_of_a_call_is_read_in_one_pass(format):
    """Policies do fall into such loops. A parser that rescans would take minutes."""
    whole = said(format, "hello")
    opened = whole[: whole.index("hello")]
    for piece in (opened, " ", '\\"', "<"):
        _, calls = parse(format, opened + piece * (300_000 // len(piece)))
        assert calls
        assert all(call.error for call in calls)
