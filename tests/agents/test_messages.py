import copy

import pytest

from agentic_rl.agents.messages import normalised

IMAGE = {"type": "image", "image": "a.png"}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}


def said(role, content, **others):
    return {"role": role, "content": content, **others}


def text(value, kind="text"):
    return {"type": kind, "text": value}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (said("user", " Hi\n", name="Ann"), said("user", " Hi\n", name="Ann")),
        (said("user", [text("a"), "b", text("c", "input_text")]), said("user", "a\nb\nc")),
        (said("user", ["a", "b", IMAGE, "c"]), said("user", [text("a\nb"), IMAGE, text("c")])),
        (said("developer", "a"), said("system", "a")),
        (said("tool", {"price": "七"}), said("tool", '{"price": "七"}')),
        (said("tool", ["a", 1]), said("tool", '["a", 1]')),
        (said("tool", [text("a")]), said("tool", "a")),
        (said("assistant", "a", tool_calls=[], refusal=None), said("assistant", "a")),
        ({"role": "assistant", "tool_calls": [CALL]}, said("assistant", "", tool_calls=[CALL])),
        (said("assistant", "a", thinking="t"), said("assistant", "a", reasoning_content="t")),
        (
            said("assistant", None, reasoning="t", reasoning_content="t"),
            said("assistant", "", reasoning_content="t"),
        ),
        (
            said("assistant", [{"type": "thinking", "thinking": "t"}, text("a")]),
            said("assistant", "a", reasoning_content="t"),
        ),
    ],
)
def test_every_form_of_a_message_becomes_one(given, expected):
    before = copy.deepcopy(given)
    assert normalised([given]) == normalised([expected]) == [expected]
    assert given == before


def test_only_the_leading_system_messages_are_merged():
    rest = [said("user", "c"), said("system", "d")]
    given = [said("system", "a"), said("system", ""), said("developer", [text("b")]), *rest]
    assert normalised(given) == [said("system", "a\n\nb"), *rest]


@pytest.mark.parametrize(
    ("message", "named"),
    [
        ("hello", "must be a dict with a role"),
        (said("tool_response", "a"), "the role 'tool_response'"),
        ({"role": "user", "text": "a"}, "no content; its keys are role, text"),
        ({"role": "assistant", "value": "a"}, "no content; its keys are role, value"),
        (said("user", {"a": 1}), "text or a list of parts"),
        (said("user", [{"type": "input_audio"}]), "input_audio"),
        (said("user", [{"type": "text", "content": "a"}]), "'content': 'a'"),
        (said("user", "a", images=["a.png"]), "`images`"),
        (said("user", "a", tool_calls=[CALL]), "`tool_calls` in a user message"),
        (said("assistant", "", function_call={"name": "f"}), "`function_call`"),
        (said("assistant", "", tool_calls=[{"name": "f"}]), "`tool_calls` must be"),
        (said("assistant", "a", reasoning={"effort": "low"}), "a thought must be text"),
    ],
)
def test_what_cannot_reach_the_model_is_named(message, named):
    with pytest.raises(ValueError, match=rf"messages\[1\].*{named}"):
        normalised([said("user", "Hi"), message])
