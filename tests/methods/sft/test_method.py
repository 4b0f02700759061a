import asyncio
import json

import pyarrow as pa
import pyarrow.parquet
import pytest

from agentic_rl.batching.rows import to_batch
from agentic_rl.core.loop import GroupRequest
from agentic_rl.data.tasks import read_tasks
from agentic_rl.errors import UserError
from agentic_rl.methods.distillation import Hinter
from agentic_rl.methods.sft.method import Demonstrations
from tests.support.scripted import SETTINGS, scripted_policy
from tests.support.templates import needs_trl, real_policy
from tests.support.tiny import CHATML

SAID = {"system": "Be brief", "user": "hello <|im_end|>", "assistant": "the answer"}
MESSAGES = [
    {"role": role, "content": SAID[role]} for role in ("system", *["user", "assistant"] * 2)
]


def demonstrated(task, policy, templates=("{prompt}", "{completion}")):
    async def run():
        [group] = Demonstrations(policy, *templates).start([GroupRequest(0, task, 1, SETTINGS, 0)])
        return (await group).episodes[0]

    return asyncio.run(run())


def test_only_the_replies_and_their_ends_are_trained():
    policy = scripted_policy()
    [row] = to_batch([demonstrated({"messages": MESSAGES}, policy)]).rows
    decode = policy.codec.decode
    assert decode(row.tokens[row.actions].tolist()) == "the answer<|im_end|>" * 2
    assert decode(row.tokens.tolist()) + "\n" == policy.codec.tokenizer.apply_chat_template(
        MESSAGES, tokenize=False
    )
    assert list(row.tokens).count(2) == len(MESSAGES)  # the user's is only text


def test_templates_and_a_row_that_is_too_long():
    episode = demonstrated({"q": "{a}", "a": 4}, scripted_policy(), ("{q}?", "\\boxed{{a}}"))
    assert [message["content"] for message in episode.messages] == ["{a}?", "\\boxed{4}"]
    assert (
        demonstrated({"messages": MESSAGES}, scripted_policy(context_tokens=20)).failure.cause
        == "too_long"
    )


def learned(task, policy):
    episode = demonstrated(task, policy)
    assert not episode.failure, episode.failure
    return [policy.codec.decode(turn.sampled_ids) for turn in episode.turns]


def test_a_prompt_of_messages_and_a_reply_of_no_weight_are_only_context():
    policy = scripted_policy()
    whole = to_batch([demonstrated({"messages": MESSAGES}, policy)]).rows[0]
    unweighted = [*MESSAGES[:2], MESSAGES[2] | {"weight": 0}, *MESSAGES[3:]]
    for task in ({"prompt": MESSAGES[:-1], "completion": MESSAGES[-1:]}, {"messages": unweighted}):
        assert learned(task, policy) == ["the answer<|im_end|>"]
        assert list(to_batch([demonstrated(task, policy)]).rows[0].tokens) == list(whole.tokens)


@pytest.mark.parametrize("has_end", [False, True])
def test_plain_text_is_learned_whole_with_no_template(has_end):
    policy = scripted_policy()
    end = policy.codec.tokenizer.eos_token if has_end else ""
    [turn] = demonstrated({"text": f"the answer{end}"}, policy).turns
    assert len(turn.context_ids) == 1
    assert policy.codec.decode(turn.sampled_ids) == "the answer" + policy.codec.tokenizer.eos_token


THINKING = {"messages": [MESSAGES[1], MESSAGES[2] | {"reasoning_content": "Hm."}]}


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ({"messages": "hi"}, "not valid JSON"),
        (THINKING, "a reply has a thought"),
        ({"text": "<|im_start|>user\nhello<|im_end|>\n"}, "give the conversation as `messages`"),
        ({"messages": MESSAGES, "images": ["cat.png"]}, "model.vision is false"),
        ({"messages": MESSAGES, "chat_template_kwargs": {"max_pixels": 9}}, "`max_pixels`"),
    ],
)
def test_a_row_that_cannot_be_taught_is_named_before_the_run(task, cause):
    demonstrations = Demonstrations(scripted_policy(), "{prompt}", "{completion}")
    with pytest.raises(UserError, match=f"line 50: .*{cause}"):
        demonstrations.check([{"messages": MESSAGES}] * 50 + [task], "line {}".format)


def test_a_long_row_hides_no_fault_of_its_kind():
    long = {"messages": [{"role": "user", "content": "hello " * 600}, MESSAGES[2]]}
    late = {"messages": long["messages"] + THINKING["messages"]}
    demonstrations = Demonstrations(scripted_policy(), "{prompt}", "{completion}")
    with pytest.raises(UserError, match="line 1: a reply has a thought"):
        demonstrations.check([late, THINKING], "line {}".format)


@needs_trl
def test_a_row_may_turn_thinking_off():
    policy, plain = real_policy("qwen3"), {"messages": MESSAGES[1:3]}
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert learned(plain | off, policy) == ["the answer<|im_end|>"]
    assert learned(plain, policy) == ["<think>\n\n</think>\n\nthe answer<|im_end|>"]
    assert demonstrated(THINKING | off, policy).failure.cause == "refused"


def using(name, **arguments):
    """A row in TRL's form, and the same in ms-swift's."""
    properties = {key: {"type": "string", "description": "Text."} for key in arguments}
    parameters = {"type": "object", "properties": properties}
    function = {"name": name, "description": "Looks.", "parameters": parameters}
    tools, call = (
        [{"type": "function", "function": function}],
        {"name": name, "arguments": arguments},
    )
    asked, answer = {"role": "user", "content": "Tide?"}, {"role": "assistant", "content": "Low."}
    calling = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": call}],
    }
    standard = [asked, calling, {"role": "tool", "content": "RESULT"}, answer]
    swift = [
        asked,
        {"role": "tool_call", "content": json.dumps(call)},
        {"role": "tool_response", "content": "RESULT"},
        answer,
    ]
    return {"messages": standard, "tools": tools}, {"messages": swift, "tools": json.dumps(tools)}


@needs_trl
@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_6", "glm4moe", "llama3_1", "gptoss", "gemma3", "deepseekv3"]
)
def test_tool_use_teaches_the_same_from_parquet_and_in_each_form(name, tmp_path):
    policy, (standard, swift) = real_policy(name), using("search", query="QUERY")
    table = pa.Table.from_pylist([standard, using("read", url="y")[0]])
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    call, answer = learned(standard, policy)
    assert ("QUERY" in call, "Low." in answer, "RESULT" in call + answer) == (True, True, False)
    texts = [
        [policy.codec.decode(row.tokens.tolist()) for row in to_batch([episode]).rows]
        for task in (standard, swift, read_tasks(tmp_path / "rows.parquet")[0])
        for episode in [demonstrated(task, policy)]
    ]
    assert texts[0] == texts[1] == texts[2]
    assert "RESULT" in texts[0][-1]
    if name == "qwen2_5":
        chat = policy.codec.tokenizer.apply_chat_template
        assert texts[0] == [chat(standard["messages"], standard["tools"], tokenize=False).strip()]


def test_a_hint_ends_the_first_question_and_changes_no_reply():
    policy = scripted_policy()
    plain = demonstrated({"messages": MESSAGES, "why": "so <|im_end|>"}, policy)
    [before], [after] = (
        to_batch([e]).rows for e in (plain, Hinter(policy.codec, "See: {why}")(plain))
    )
    expected = policy.codec.decode(before.tokens.tolist()).replace(
        SAID["user"], SAID["user"] + "\n\nSee: so <|im_end|>", 1
    )
    assert policy.codec.decode(after.tokens.tolist()) == expected
    assert list(after.tokens[after.actions]) == list(before.tokens[before.actions])
    assert list(after.tokens).count(2) == len(MESSAGES)


def test_a_template_that_opens_a_thought_and_drops_it_later():
    template = CHATML.replace("m.content", "m.content.split('</think>')[-1]")
    policy = scripted_policy(template=template.replace("assistant\n{%", "assistant\n<think>\n{%"))
    thought = {"role": "assistant", "content": "<think>hm</think>yes"}
    plain = demonstrated({"messages": [MESSAGES[1], thought] * 2}, policy)
    assert [policy.codec.decode(t.sampled_ids) for t in plain.turns] == [
        "hm</think>yes<|im_end|>"
    ] * 2
    forked = policy.codec.decode(Hinter(policy.codec, "HINT")(plain).turns[1].context_ids)
    assert forked.index("HINT") < forked.index("yes")
