import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentic_rl.agents.tool_formats import FORMATS
from agentic_rl.core.tool_call import ToolCall
from agentic_rl.tools.tool import as_tool


def add(a: int, b: int = 0) -> int: ...
def say(text: str) -> str: ...


TOOLS = [as_tool(add).schema, as_tool(say).schema]
ADD = '{"name": "add", "arguments": {"a": 1}}'


@pytest.mark.parametrize(
    ("format", "text", "content", "calls"),
    [
        ("hermes", " no call ", " no call ", []),
        ("hermes", f"So\n<tool_call>\n{ADD}\n</tool_call><tool_call>{ADD}", "So", [{"a": 1}] * 2),
        ("hermes", f"<think><tool_call>{ADD}</tool_call></think>a", None, []),
        ("hermes", f"<think><tool_call>{ADD}</tool_call>", None, []),
        (
            "hermes",
            '<tool_call>{"name": "say", "arguments": {"text": "a\nb"}}',
            "",
            [{"text": "a\nb"}],
        ),
        ("llama", '<|python_tag|>{"name": "add", "parameters": {"a": 1}}', "", [{"a": 1}]),
        ("llama", '{"type": "function", "name": "add", "parameters": {}}', "", [{}]),
        ("llama", '{"name": "an answer in JSON"}', None, []),
        ("tags", "Hm <say>1 < 2</say>.", "Hm", [{"text": "1 < 2"}]),
        ("tags", '<add>{"a": 1}</add>', "", [{"a": 1}]),
        ("tags", "<b>bold</b>", None, []),
    ],
)
def test_calls_are_found(format, text, content, calls):
    said, found = FORMATS[format].parse(text, TOOLS, "id")
    assert said == (text if content is None else content)
    assert [(call.arguments, call.error) for call in found] == [(call, None) for call in calls]
    assert len({call.id for call in found}) == len(calls)


@pytest.mark.parametrize(
    ("format", "text", "error"),
    [
        ("hermes", "<tool_call>{'name': 1}</tool_call>", "not valid JSON"),
        ("hermes", "<tool_call>" + "[" * 10**5, "nested too deeply"),
        ("hermes", '<tool_call>{"name": "add", "arguments": {"a": NaN}}', "not valid JSON"),
        ("hermes", "<tool_call>[]</tool_call>", 'with a "name"'),
        ("hermes", '<tool_call>{"name": "rm"}</tool_call>', "no tool rm; use add or say"),
        ("llama", '{"name": "add", "parameters": [1]}', "must be a JSON object"),
        ("tags", "<add>1, 2</add>", "not valid JSON"),
        ("tags", "<say>open", "must end with </say>"),
    ],
    ids=lambda value: value[:30],
)
def test_a_malformed_call_says_why(format, text, error):
    [call] = FORMATS[format].parse(text, TOOLS, "id")[1]
    assert error in call.error


PIECES = ["<tool_call>", "</tool_call>", "<say>", "</say>", "<add>", "</add>", ADD, '"', "{", "1"]


@given(st.sampled_from(list(FORMATS)), st.lists(st.sampled_from(PIECES)).map("".join))
def test_no_reply_makes_a_parser_raise(format, text):
    said, calls = FORMATS[format].parse(text, TOOLS, "id")
    assert calls or said == text


def test_tags_join_a_system_message_that_is_in_parts():
    own = {"type": "text", "text": "Be brief."}
    [system], _ = FORMATS["tags"].prompt([{"role": "system", "content": [own]}], TOOLS)
    first, guide = system["content"]
    assert first == own
    assert "<say>text</say>" in guide["text"]


def test_tags_spell_tools_and_earlier_calls_as_text():
    call = ToolCall("1", "say", {"text": "hi"})
    history = [{"role": "assistant", "tool_calls": [call.as_json()]}, *map(call.result, "ab")]
    (system, *rest), tools = FORMATS["tags"].prompt(history, TOOLS)
    assert "<say>text</say>" in system["content"]
    assert [message["content"] for message in rest] == ["<say>hi</say>", "Result: a\nResult: b"]
    assert not tools
