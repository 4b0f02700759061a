import csv
import json

import pyarrow as pa
import pyarrow.parquet
import pytest

from agentic_rl.data.tasks import read_tasks
from agentic_rl.errors import UserError
from agentic_rl.methods.sft.rows import conversation


def meaning(row, prompt="{prompt}", completion="{completion}"):
    return conversation(row, prompt, completion, "line 3")


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def shared(*turns):
    return [{"from": role, "value": value} for role, value in turns]


SYSTEM, ASKED, ANSWER = said("system", "Be brief."), said("user", "2\n+3?"), said("assistant", "5")
HI = [said("user", "Hi"), said("assistant", "Hello")]
CHAT = [SYSTEM, *HI, ASKED, ANSWER]
EARLIER = {"system": "Be brief.", "history": [["Hi", "Hello"]]}
CHATS = {
    "messages": {"messages": CHAT, "prompt": "Hi", "id": 7, "label": True},
    "parts": {
        "messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]
    },
    "developer": {"messages": [said("developer", "Be brief."), *CHAT[1:]]},
    "a system column": {"system": "Be brief.", "messages": CHAT[1:]},
    "a repeated system column": {"system_prompt": "Be brief.", "messages": CHAT},
    "ShareGPT": {
        "system": "Be brief.",
        "conversations": shared(
            ("human", "Hi"), ("gpt", "Hello"), ("human", "2\n+3?"), ("gpt", "5")
        ),
    },
    "ms-swift's pairs": {
        "system": "Be brief.",
        "conversation": [
            {"human": "Hi", "assistant": "Hello"},
            {"human": "2\n+3?", "assistant": "5"},
        ],
    },
    "query": EARLIER | {"query": "2\n+3?", "response": "5"},
    "Alpaca": EARLIER | {"instruction": "2", "input": "+3?", "output": "5", "text": "all of it"},
    "Alpaca with no input": EARLIER | {"instruction": "2\n+3?", "input": "", "output": 5},
    "two spellings": {"messages": CHAT, "conversations": shared(*(m.values() for m in CHAT))},
}

SEARCH = {"name": "search", "arguments": {"query": "x"}}
READ = {"name": "read", "arguments": {"url": "y"}}
FUNCTIONS = [
    {"name": call["name"], "parameters": {"properties": {key: {"type": "string"}}}}
    for call in (SEARCH, READ)
    for key in call["arguments"]
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
CALLS = [
    {"id": f"call0000{n}", "type": "function", "function": call}
    for n, call in enumerate((SEARCH, READ))
]
RESULTS = [
    said("tool", "found", tool_call_id="call00000", name="search"),
    said("tool", "a page", tool_call_id="call00001", name="read"),
]
WITH_CALLS = [ASKED, said("assistant", "", tool_calls=CALLS), *RESULTS, ANSWER]


def calling(calls, tools=TOOLS, results=RESULTS):
    messages = [ASKED, said("assistant", None, tool_calls=calls), *results, ANSWER]
    return {"tools": tools, "messages": messages}


def spelled(call):
    return call | {"arguments": json.dumps(call["arguments"])}


TOOL_USES = {
    "TRL": calling([{"type": "function", "function": call} for call in (SEARCH, READ)]),
    "OpenAI": calling([call | {"function": spelled(call["function"])} for call in CALLS]),
    "text": calling(json.dumps(CALLS), json.dumps(TOOLS)),
    "lists of text": calling(list(map(json.dumps, CALLS)), list(map(json.dumps, TOOLS))),
    "no wrappers": calling(
        [SEARCH, READ], FUNCTIONS, [said("tool", r["content"]) for r in RESULTS]
    ),
    "ms-swift": {
        "tools": json.dumps(TOOLS),
        "messages": [
            ASKED,
            *(said("tool_call", json.dumps(call)) for call in (SEARCH, READ)),
            *(said("tool_response", result["content"]) for result in RESULTS),
            ANSWER,
        ],
    },
    "ShareGPT": {
        "tools": json.dumps(FUNCTIONS),
        "conversations": shared(
            ("human", ASKED["content"]),
            ("function_call", json.dumps([SEARCH, READ])),
            *(("observation", result["content"]) for result in RESULTS),
            ("gpt", "5"),
        ),
    },
    "Anthropic": {
        "tools": [{"name": f["name"], "input_schema": f["parameters"]} for f in FUNCTIONS],
        "messages": [
            said("user", [{"type": "text", "text": ASKED["content"]}]),
            said(
                "assistant",
                [
                    {"type": "tool_use", "name": c["name"], "input": c["arguments"]}
                    for c in (SEARCH, READ)
                ],
            ),
            said("user", [{"type": "tool_result", "content": r["content"]} for r in RESULTS]),
            said("assistant", [{"type": "text", "text": "5"}]),
        ],
    },
}


@pytest.fixture(params=["jsonl", "parquet", "csv"])
def stored(request, tmp_path):
    """A row as it comes back from a file."""

    def store(row):
        file = tmp_path / f"rows.{request.param}"
        if request.param == "parquet":
            pyarrow.parquet.write_table(pa.Table.from_pylist([row, row]), file)
        elif request.param == "csv":
            cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()]
            with file.open("w", newline="") as opened:
                csv.writer(opened).writerows([list(row), cells, cells])
        else:
            file.write_text(f"{json.dumps(row)}\n" * 2)
        return read_tasks(file)[0]

    return store


@pytest.mark.parametrize("form", CHATS)
def test_each_form_of_a_chat(stored, form):
    found = meaning(stored(CHATS[form]))
    assert (found.messages, found.learned, found.tools) == (CHAT, [2, 4], [])


@pytest.mark.parametrize("form", TOOL_USES)
def test_each_form_of_tool_use(stored, form):
    found = meaning(stored(TOOL_USES[form]))
    assert (found.messages, found.learned, found.tools) == (WITH_CALLS, [1, 4], TOOLS)


def test_only_the_completion_of_a_prompt_of_messages_is_learned(stored):
    for completion in ([ANSWER], "5"):
        found = meaning(stored({"prompt": CHAT[:-1], "completion": completion}))
        assert (found.messages, found.learned) == (CHAT, [4])


def test_templates_choose_the_columns():
    row = {"q": "2\n+3?", "chosen": [ANSWER], "rejected": [said("assistant", "6")], **EARLIER}
    assert meaning(row, "{q}", "{chosen}").messages == CHAT
    found = meaning({"system": "s", "q": "[a", "label": {"n": 0}}, "{system}: {q}", "{label}")
    assert found.messages == [said("user", "s: [a"), said("assistant", '{"n": 0}')]
    with pytest.raises(UserError, match="`chosen` is not text"):
        meaning(row, "{q}", "So: {chosen}")


@pytest.mark.parametrize("off", [{"weight": 0}, {"loss": False}, {"loss_scale": 0.0}])
def test_a_reply_of_no_weight_is_only_context(stored, off):
    found = meaning(stored({"messages": [SYSTEM, HI[0] | off, HI[1] | off, ASKED, ANSWER]}))
    assert (found.messages, found.learned) == (CHAT, [4])


def test_calls_join_the_text_or_thought_before_them():
    call = said("tool_call", json.dumps(SEARCH))
    reply = said("assistant", "<think>Hm.</think>\n", tool_calls=CALLS[:1])
    apart = [ASKED, said("assistant", reply["content"]), call]
    within = [ASKED, said("function_call", reply["content"] + call["content"])]
    legacy = [ASKED, said("assistant", reply["content"], function_call=spelled(SEARCH))]
    for messages in (apart, within, legacy):
        found = meaning({"messages": messages, "functions": FUNCTIONS})
        assert (found.messages, found.tools) == ([ASKED, reply], TOOLS)
    assert meaning({"messages": [ASKED, call | {"loss": False}, call, *HI]}).learned == [3]


def test_results_find_their_calls_in_any_order():
    results = [said("tool", "a page", name="read"), said("tool", "found")]
    assert meaning(calling(CALLS, results=results)).messages[2:4] == RESULTS[::-1]


def test_a_null_that_the_row_wrote_stays(stored):
    call = {"name": "search", "arguments": {"query": None}}
    [found] = meaning(stored(calling([spelled(call)]))).messages[1]["tool_calls"]
    assert found["function"] == call


def test_images_take_their_places():
    a, b = ({"type": "image", "image": name} for name in "ab")
    text = {"type": "text", "text": "or"}
    for content, placed in [
        ("<image>or<image>", [a, text, b]),
        ([{"type": "image"}, text, {"type": "image", "text": None}], [a, text, b | {"text": None}]),
        ("or", [a, b, text]),
    ]:
        found = meaning({"messages": [said("user", content), ANSWER], "images": ["a", "b"]})
        assert found.messages == [said("user", placed), ANSWER]


def test_plain_text_and_template_options(stored):
    assert meaning(stored({"text": "5"})) == meaning({"messages": [ANSWER]})
    assert meaning({"text": "5"}).is_plain_text
    off = {"enable_thinking": False}
    for columns in (off, {"chat_template_kwargs": off}):
        assert meaning(stored({"messages": HI} | columns)).template_options == off


def replying(**keys):
    return {"messages": [ASKED, ANSWER | keys]}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": "hi"}, "messages is text, and not valid JSON"),
        ({"messages": [[ASKED]]}, "must be a list of objects"),
        ({"messages": "[]"}, "it needs `messages`"),
        ({"messages": [{"speaker": "me"}]}, r"messages\[0\] has no `role`"),
        ({"messages": [said("critic", "No."), ANSWER]}, "has the role 'critic'"),
        ({"messages": [SYSTEM, ASKED]}, "no reply"),
        ({"messages": [ANSWER, *HI]}, "a reply to nothing"),
        ({"messages": [*HI, ANSWER]}, "both replies"),
        ({"messages": [ASKED | {"weight": 1}, ANSWER]}, "only replies are learned"),
        ({"messages": [ASKED | {"name": "Ann"}, ANSWER]}, "cannot honour `name`"),
        ({"messages": [*HI, said("tool_call", json.dumps(READ), loss=False)]}, "another weight"),
        ({"messages": [ASKED, said("tool_call", "read(y)")]}, "the call is text"),
        ({"messages": [ANSWER | {"thinking": "Hm."}]}, "only be plain text"),
        (replying(weight=0), "no reply"),
        (replying(loss_scale=2.0), "`loss_scale` is 2.0"),
        (replying(content=None), "has no content"),
        (replying(refusal="No."), "cannot honour `refusal`"),
        (replying(content=[{"type": "text", "text": "5", "weight": 0}]), "`weight` in a part"),
        (replying(content=[{"type": "audio"}]), "only text and images"),
        (calling([{"name": "read", "arguments": "{url"}]), "arguments of read is text"),
        (calling([{"name": "read", "arguments": {"url": b""}}]), "store them as JSON text"),
        (calling([{"name": "read", "params": {"url": "y"}}]), "not `params`"),
        (calling(CALLS, [{"type": "web_search"}]), "only functions"),
        (calling(CALLS) | {"parallel_tool_calls": False}, "several calls"),
        (calling(CALLS) | {"tool_choice": "required"}, "`tool_choice`"),
        (replying() | {"label": False}, "a reply to avoid"),
        (replying() | {"rejected_response": "6"}, "preference training"),
        (replying() | {"weight": 0.5}, "weighs all rows alike"),
        (replying() | {"videos": ["a.mp4"]}, "only text and images"),
        (replying() | {"completion_mask": [0, 1]}, "its own tokens"),
        (replying() | {"history": [["Hi", "Hello"]]}, "`history` would not"),
        (replying() | {"conversations": HI}, "disagree"),
        (replying() | {"prompt": HI[:1], "completion": HI[1:]}, "disagree"),
        ({"messages": CHAT, "system": "Be long."}, "`system` disagrees"),
        ({"messages": CHAT[:-1], "response": "5"}, "`response` would not be learned"),
        ({"messages": [said("user", "<image>"), ANSWER], "images": ["a", "b"]}, "mark 1"),
        ({"instruction": "Who?", "context": "Ann ran.", "response": "Ann"}, "`context` would not"),
        ({"prompt": "Who?", "reasoning": "Hm.", "completion": "Ann"}, "`reasoning` would not"),
        ({"prompt": "Who?", "completion": float("nan")}, "NaN"),
        ({"prompt": "Who?", "text": "Ann"}, "and has prompt, text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused(row, cause):
    with pytest.raises(UserError, match=f"line 3: .*{cause}"):
        meaning(row)
