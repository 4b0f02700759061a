import asyncio

import pytest

from agentic_rl.agents.function import FunctionRunner
from agentic_rl.agents.loops import use_tools
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.core.tool_call import tool_schema
from agentic_rl.gateway.anthropic_messages import Messages
from agentic_rl.gateway.config import GatewayConfig
from agentic_rl.gateway.episodes import with_gateway
from agentic_rl.gateway.openai_completions import ChatCompletion
from tests.support.remote import HI, THINKERS, policy, thinker, tool_call
from tests.support.scripted import group_request
from tests.support.services import completion, service

ECHO = tool_schema("echo", "", {"type": "object", "properties": {}})


def echo(text: str) -> str:
    return text


async def with_our_loop(task, chat):
    return (await use_tools(chat, HI, [echo])).answer == "7"


async def rebuilding(task, chat):
    await chat.complete(HI, tools=[echo])
    call = {"role": "assistant", "content": "Let me see.", "tool_calls": [tool_call("mine")]}
    result = {"role": "tool", "tool_call_id": "mine", "content": "7"}
    rules = {"role": "system", "content": "Go on."}
    return (await chat.complete([rules, *HI, call, result], tools=[echo])).text == "7"


async def through_the_gateway(task, chat):
    import openai

    async with openai.AsyncOpenAI(base_url=chat.base_url, api_key=chat.api_key) as client:
        create = client.chat.completions.create
        [call] = (await create(model="m", messages=HI, tools=[ECHO])).choices[0].message.tool_calls
        said = {"role": "assistant", "content": None, "tool_calls": [call.model_dump()]}
        result = {"role": "tool", "tool_call_id": call.id, "content": "7"}
        answer = await create(model="m", messages=[*HI, said, result], tools=[ECHO])
    return answer.choices[0].message.content == "7"


def episode(agent, answer):
    with service(answer) as (url, _):
        runner = FunctionRunner(agent, policy(url), 60, 1)
        return asyncio.run(runner.episode(group_request(0, size=1), 0))


@pytest.mark.parametrize("provider", THINKERS)
@pytest.mark.parametrize(
    "agent",
    [
        with_our_loop,
        rebuilding,
        pytest.param(
            with_gateway(through_the_gateway, GatewayConfig(enabled=True)), marks=pytest.mark.slow
        ),
    ],
)
def test_a_thinking_model_gets_its_state_back_after_a_tool_call(agent, provider):
    done = episode(agent, thinker(provider))
    assert (done.failure, done.reward) == (None, 1)
    assert "c2ln" not in str(done.messages)


def test_equal_calls_without_ids_each_keep_their_own_signature():
    def answer(body):
        turn = len(body["messages"])
        calls = [tool_call("", signature=(turn, place)) for place in range(2)]
        return completion(None, tool_calls=calls) if turn < 7 else completion("7")

    with service(answer) as (url, heard):
        runner = FunctionRunner(with_our_loop, policy(url), 60, 1)
        asyncio.run(runner.episode(group_request(0, size=1), 0))
    sent = [c["signature"] for m in heard[-1][1]["messages"] for c in m.get("tool_calls", ())]
    assert sent == [[1, 0], [1, 1], [4, 0], [4, 1]]


def test_an_edited_thought_stays_and_an_agents_own_message_gains_nothing():
    async def converse(dialogue):
        reply = (await dialogue.reply(HI, [], SamplingSettings(9))).reply
        await dialogue.reply([*HI, reply.message | edit, *HI, own, *HI], [], SamplingSettings(9))

    edit, own = {"reasoning_content": "Short."}, {"role": "assistant", "content": "8"}
    with service(lambda _: completion("7", reasoning_content="Long.")) as (url, heard):
        asyncio.run(converse(policy(url).dialogue(0, 0)))
    assert heard[1][1]["messages"][1::2] == [{"role": "assistant", "content": "7"} | edit, own]


@pytest.mark.parametrize("ending", ["content_filter", "content_filter: RECITATION", "SAFETY"])
@pytest.mark.parametrize("content", [None, "The ans"])
def test_a_filtered_reply_is_a_failure_and_not_a_wrong_answer(ending, content):
    async def forgiving(task, chat):
        try:
            return await with_our_loop(task, chat)
        except Exception:
            return 0

    done = episode(forgiving, lambda _: completion(content, ending))
    assert (done.reward, done.failure.cause) == (None, "ContentFilteredError")


def test_a_call_that_gemini_could_not_parse_is_the_models_fault():
    ending = "function_call_filter: MALFORMED_FUNCTION_CALL"
    done = episode(with_our_loop, lambda _: completion(None, ending))
    assert (done.reward, done.metrics["malformed_calls"]) == (0, 1)


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning"])
def test_a_thought_is_kept_apart_and_goes_back_as_it_came(key):
    async def converse(dialogue):
        reply = (await dialogue.reply(HI, [], SamplingSettings(9))).reply
        await dialogue.reply([*HI, reply.message, *HI], [], SamplingSettings(9))
        return reply

    with service(lambda _: completion("7", **{key: "Hm."})) as (url, heard):
        reply = asyncio.run(converse(policy(url).dialogue(0, 0)))
    assert (reply.text, reply.reasoning, reply.raw_text) == ("7", "Hm.", "Hm.\n\n7")
    assert heard[1][1]["messages"][1] == {"role": "assistant", "content": "7", key: "Hm."}


@pytest.mark.parametrize(
    ("content", "thought", "text"),
    [
        ("<think>\nIs it 5?\n</think>\n\n7", "Is it 5?", "7"),
        ("Is it 5?\n</think>\n\n7", "Is it 5?", "7"),
        ("<think>Is it 5", "Is it 5", ""),
        ("Write </think> to end it.", "", "Write </think> to end it."),
        ("Like this:\n<think>\na\n</think>\n", "", "Like this:\n<think>\na\n</think>\n"),
    ],
)
def test_a_thought_left_in_the_content_is_no_answer_and_goes_back_there(content, thought, text):
    async def converse(dialogue):
        reply = (await dialogue.reply(HI, [], SamplingSettings(9))).reply
        await dialogue.reply([*HI, reply.message, *HI], [], SamplingSettings(9))
        return reply

    with service(lambda _: completion(content)) as (url, heard):
        reply = asyncio.run(converse(policy(url).dialogue(0, 0)))
    assert (reply.reasoning, reply.text) == (thought, text)
    assert heard[1][1]["messages"][1] == {"role": "assistant", "content": content}


def test_the_api_gets_messages_in_the_form_that_all_apis_take():
    said = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "Yes?"}, *HI]
    rules = {"role": "developer", "content": "Be brief."}
    with service(lambda _: completion("7")) as (url, heard):
        for request in (
            Messages(system="Be brief.", messages=said),
            ChatCompletion(messages=[rules, *said]),
        ):
            asyncio.run(
                policy(url).dialogue(0, 0).reply(request.call().prompt, [], SamplingSettings(9))
            )
    assert [body["messages"] for _, body, *_ in heard] == [[rules | {"role": "system"}, *said]] * 2
