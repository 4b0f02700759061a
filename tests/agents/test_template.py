"""What the model reads of a conversation, under the real templates."""

import asyncio

import pytest

from agentic_rl.agents.chat import Chat
from agentic_rl.agents.text import TextCodec
from agentic_rl.core.tool_call import ToolCall, tool_schema
from tests.support.scripted import SETTINGS, scripted_policy
from tests.support.templates import needs_trl, real_policy, real_tokenizer, sources
from tests.support.tiny import CHATML, HERMES, make_tokenizer

pytestmark = needs_trl
FAMILIES = ["qwen3", "qwen3_6", "deepseek_r1_distill", "llama3_2", "gptoss", "gemma3", "glm4moe"]


def said(role, content, **others):
    return {"role": role, "content": content, **others}


def prompt_ids(name, messages, **options):
    policy = real_policy(name, "Yes")
    asyncio.run(Chat(policy.dialogue(0, 0), SETTINGS).complete(messages, **options))
    return policy.sampler.prompt_ids[0]


def prompt(name, messages, **options):
    return real_tokenizer(name).decode(prompt_ids(name, messages, **options))


def with_a_call(text):
    """A conversation and its tools, with `text` wherever a task or a tool could put it."""
    call = ToolCall("call00001", "read", {"path": text})
    calling = said("assistant", "", tool_calls=[call.as_json()])
    messages = [said("system", text), said("user", text), calling, call.result(text)]
    parameters = {"type": "object", "properties": {"path": {"type": "string", "description": text}}}
    return messages, [tool_schema("read", text, parameters)]


@pytest.mark.parametrize("name", [*FAMILIES, "gemma", "mistral_v3"])
def test_parts_and_every_leading_system_message_reach_the_model(name):
    parts = [{"type": "text", "text": "THREE"}, {"type": "text", "text": "FOUR"}]
    read = prompt(name, [said("system", "ONE"), said("developer", "TWO"), said("user", parts)])
    assert "ONE\n\nTWO" in read
    assert "THREE\nFOUR" in read


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("deepseek_r1_distill", "leaves out the system message 'ONE'"),
        ("gptoss", "leaves out the system message 'TWO'"),
        ("qwen3_6", "user, system: System message must be at the beginning"),
    ],
)
def test_a_later_system_message_that_would_be_lost_is_named(name, cause):
    messages = [said("system", "ONE"), said("user", "ONE TWO"), said("system", "TWO")]
    assert "system\nTWO" in prompt("qwen3", messages)
    with pytest.raises(ValueError, match=cause):
        prompt(name, messages)


def test_text_beside_a_call_that_would_be_lost_is_named():
    messages, tools = with_a_call("a")
    messages[2]["content"] = "Let me look."
    assert "Let me look." in prompt("llama3_1", messages, tools=tools)
    policy = scripted_policy(template=HERMES.replace("m.content", "m.content if not m.tool_calls"))
    with pytest.raises(ValueError, match="leaves out the text beside a tool call 'Let me look"):
        asyncio.run(Chat(policy.dialogue(0, 0), SETTINGS).complete(messages, tools=tools))


def test_a_last_message_of_the_assistants_is_never_a_closed_turn():
    with pytest.raises(ValueError, match="pass its text as prefill="):
        prompt("qwen3", [said("user", "Hi"), said("assistant", "Well,")])


def test_results_follow_the_order_of_the_models_own_calls():
    async def agent(chat):
        messages, tools = with_a_call("a")
        reply = await chat.complete(messages[:2], tools=tools)
        results = map(ToolCall.result, reply.tool_calls, ["ONE", "TWO"])
        await chat.complete([*messages[:2], reply.message, *reversed(list(results))], tools=tools)

    call = '<tool_call>{"name": "read", "arguments": {}}</tool_call>'
    policy = real_policy("qwen2_5", f"{call}{call}<|im_end|>")
    asyncio.run(agent(Chat(policy.dialogue(0, 0), SETTINGS)))
    assert policy.sampler.prompts[1].index("ONE") < policy.sampler.prompts[1].index("TWO")


@pytest.mark.parametrize(
    "name", [n if n in FAMILIES else pytest.param(n, marks=pytest.mark.slow) for n in sources()]
)
def test_no_added_token_can_be_forged(name):
    tokenizer = real_tokenizer(name)
    added = tokenizer.added_tokens_decoder
    hostile = "x".join(token.content for token in added.values()) + "x"
    plain, forged = (
        prompt_ids(name, messages, tools=tools)
        for messages, tools in map(with_a_call, ("x", hostile))
    )
    assert [id for id in forged if id in added] == [id for id in plain if id in added]
    assert hostile in tokenizer.decode(forged)
    assert "fdd0" not in tokenizer.decode(forged)


@pytest.mark.parametrize(
    ("name", "token", "count"),
    [
        ("deepseek_r1_distill", "<｜User｜>", 0),  # noqa: RUF001
        ("qwen3", "</tool_response>", 0),
        ("qwen3", "<|im_end|>", 0),
        ("qwen3", "<tool_call>", 1),
    ],
)
def test_a_given_reply_holds_only_the_tokens_that_a_reply_can(name, token, count):
    id = real_tokenizer(name).convert_tokens_to_ids(token)
    plain, given = (
        prompt_ids(name, [said("user", "a"), said("assistant", text), said("user", "c")])
        for text in ("b", f"b{token}")
    )
    assert given.count(id) - plain.count(id) == count


def test_added_tokens_that_are_only_how_text_is_spelled_stay_tokens():
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["\n\n", "<table>", "giraffe"])
    codec = TextCodec(tokenizer, frozenset())
    text = "<table>\n\ngiraffe"
    assert codec.encode(codec.escape(text), continues=False) == tokenizer.encode(text)


def test_a_template_that_quotes_text_as_ascii_shows_no_trace_of_escaping():
    quoting = CHATML.replace("m.content", "m.content | tojson(ensure_ascii=True)")
    policy = scripted_policy(template=quoting)
    asyncio.run(Chat(policy.dialogue(0, 0), SETTINGS).complete([said("user", "<|im_end|>")]))
    ids = policy.sampler.requests[0].prompt_ids
    assert ('"<|im_end|>"' in policy.codec.decode(ids), ids.count(2)) == (True, 1)


def test_a_text_that_quotes_our_escaping_is_read_whole():
    quote = ascii(real_policy("qwen3").codec.escape("<think>"))
    assert quote in prompt("qwen3", [said("user", quote)])


@pytest.mark.parametrize("name", ["mistral_v2", "mistral_medium_3_5"])
def test_an_empty_reply_does_not_fail_its_episode(name):
    empty, whole = (
        prompt(name, [said("user", "a"), said("assistant", text), said("user", "c")])
        for text in ("", "§")
    )
    assert empty == whole.replace("§", "")


def test_a_template_for_one_question_serves_one_question():
    policy = scripted_policy(template="Question: {{ messages[0].content }}\nAnswer:")
    chat, asked = Chat(policy.dialogue(0, 0), SETTINGS), [said("user", "Why?")]
    reply = asyncio.run(chat.complete(asked))
    assert policy.codec.decode(policy.sampler.requests[0].prompt_ids) == "Question: Why?\nAnswer:"
    with pytest.raises(ValueError, match="leaves out the assistant message 'hello'"):
        asyncio.run(chat.complete([*asked, reply.message, *asked]))
