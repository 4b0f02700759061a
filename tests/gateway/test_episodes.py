import asyncio
import json
import re
import select
import socket
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urlsplit

import aiohttp
import anthropic
import openai
import pytest
from agents.tracing.provider import DefaultTraceProvider
from agents.tracing.traces import NoOpTrace

from agentic_rl.agent_runners import as_agent
from agentic_rl.agents.function import FunctionRunner
from agentic_rl.core.episode import Group, grade_overflows
from agentic_rl.errors import ProcessDiedError
from agentic_rl.gateway.config import GatewayConfig
from agentic_rl.gateway.episodes import with_gateway
from agentic_rl.testing import ScriptedModel
from tests.support.scripted import SETTINGS, group_request, scripted_policy
from tests.support.sdk_agents import PARAMETERS, SDKS
from tests.support.tiny import HERMES, LLAMA, PLAIN

HI = [{"role": "user", "content": "hi"}]
SHOUT = [{"type": "function", "function": {"name": "shout", "parameters": PARAMETERS}}]
CALLS = {
    HERMES: 'Well.\n<tool_call>{"arguments":{"text":"é"},  "name":"shout"}</tool_call>',
    LLAMA: '{"name":"shout",  "parameters":{"text":"é"}}',
    PLAIN: "<shout> é </shout>",
}


def episodes(agent, policy, count=1, evaluation=False, **settings):
    served = with_gateway(as_agent(agent), GatewayConfig(enabled=True, **settings))
    runner = FunctionRunner(served, policy, 60, count)
    requests = [group_request(id, size=1, evaluation=evaluation) for id in range(count)]
    groups = asyncio.run(runner.run(requests))
    return [group.episodes[0] for group in groups]


def episode(agent, policy, **settings):
    [only] = episodes(agent, policy, **settings)
    assert not only.failure, only.failure.detail
    return only


def client(chat, kind=openai.OpenAI, **options):
    return kind(**{"base_url": chat.base_url, "api_key": chat.api_key} | options)


def ask(chat, messages=HI, model="m", **options):
    return client(chat).chat.completions.create(model=model, messages=messages, **options)


@pytest.mark.parametrize("template", CALLS, ids=["hermes", "llama", "tags"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("sdk", SDKS)
def test_each_sdk_calls_a_tool_on_one_unbroken_branch(sdk, stream, template):
    async def agent(task, chat):
        return float(await SDKS[sdk]("hi", chat, stream) == "Done.")

    policy = scripted_policy(CALLS[template], "Done.", template=template, context_tokens=2048)
    done = episode(agent, policy)
    first, second = done.turns
    assert (done.reward, second.parent) == (1, 0)
    assert "É" in policy.codec.decode(second.context_ids)
    seen = first.context_ids + first.sampled_ids + second.context_ids
    assert policy.sampler.requests[1].prompt_ids == seen


def test_256_episodes_at_once_are_neither_lost_nor_mixed_up():
    everyone = asyncio.Barrier(256) if hasattr(asyncio, "Barrier") else None

    async def agent(task, chat):
        messages = [{"role": "user", "content": task["question"]}]
        async with aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {chat.api_key}"}
        ) as http:
            for _ in range(2):
                await (everyone.wait() if everyone else asyncio.sleep(0))
                url = f"{chat.base_url}/chat/completions"
                async with http.post(url, json={"messages": messages}) as response:
                    messages += [(await response.json())["choices"][0]["message"], *HI]
        return int(messages[-2]["content"])

    policy = scripted_policy()
    echo = ScriptedModel(lambda p: re.search(r"question (\d+)", p)[1], policy.codec.tokenizer)
    for number, done in enumerate(episodes(agent, replace(policy, sampler=echo), 256)):
        assert done.reward == number
        assert [turn.message["content"] for turn in done.turns] == [str(number)] * 2
        assert [turn.parent for turn in done.turns] == [None, 0]


def test_a_wrong_key_and_a_finished_episodes_get_401():
    chats = []

    def agent(task, chat):
        chats.append(chat)
        with pytest.raises(openai.AuthenticationError, match="key is wrong"):
            client(chat, api_key="sk-wrong").models.list()
        return len(ask(chat).choices)

    episode(agent, scripted_policy())
    with pytest.raises(openai.AuthenticationError):
        ask(chats[0])
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        client(chats[0], anthropic.Anthropic).messages.create(model="m", messages=HI, max_tokens=1)
    assert refusal.value.body["error"]["type"] == "authentication_error"


def test_a_blocking_client_in_an_async_agent_does_not_wait_for_itself():
    async def agent(task, chat):
        response = ask(chat, n=2, temperature=0.3, max_tokens=20, stop="ll")
        assert [choice.message.content for choice in response.choices] == ["he", "he"]
        assert response.usage.completion_tokens == 12
        return response.usage.prompt_tokens

    done = episode(agent, scripted_policy())
    assert done.reward == len(done.turns[0].context_ids)
    assert {(t.settings.temperature, t.settings.max_new_tokens) for t in done.turns} == {(0.3, 20)}
    assert (
        episode(agent, scripted_policy(), ignore_sampling=True).turns[0].settings.temperature == 0.7
    )


@pytest.mark.filterwarnings("ignore:deprecated")
@pytest.mark.parametrize("stream", [False, True])
def test_text_completions_keep_their_special_tokens_and_continue(stream):
    def agent(task, chat):
        prompt = "<|im_start|>user"
        for _ in range(2):
            response = client(chat).completions.create(model="m", prompt=prompt, stream=stream)
            [part] = response if stream else [response]
            prompt += part.choices[0].text + "<|im_end|>more"
        return 0

    first, second = episode(agent, scripted_policy()).turns
    assert (first.context_ids[0], second.parent) == (1, 0)


def test_sub_agents_and_compacted_history_start_branches():
    def agent(task, chat):
        history = [*HI, ask(chat).choices[0].message, *HI]
        ask(chat, [{"role": "user", "content": "a sub-agent's task"}])
        ask(chat, history)
        ask(chat, [{"role": "user", "content": "a summary"}])
        return 0

    assert [t.parent for t in episode(agent, scripted_policy()).turns] == [None, None, 0, None]


def test_a_retry_drops_the_reply_that_was_lost_and_a_repeat_does_not():
    def agent(task, chat):
        ask(chat)
        ask(chat)
        third = ask(chat, extra_headers={"x-stainless-retry-count": "1"}).choices[0].message
        ask(chat, [*HI, third, *HI])
        return 0

    turns = episode(agent, scripted_policy("one", "lost", "three", "four")).turns
    said = [(turn.message["content"], turn.parent) for turn in turns]
    assert said == [("one", None), ("three", None), ("four", 1)]


class SlowAtFirst:
    """After `quick` replies, one that comes only if nobody cancels it."""

    def __init__(self, sampler, quick=0):
        self._sampler, self._quick, self.calls = sampler, quick, 0

    async def sample(self, request):
        self.calls += 1
        await asyncio.sleep(30 if self.calls == self._quick + 1 else 0)
        return await self._sampler.sample(request)


def test_a_real_clients_timeout_leaves_only_the_retrys_reply():
    def agent(task, chat):
        ask(chat)
        return len(ask(chat, timeout=2).choices)

    policy = scripted_policy("one", "two")
    slow = SlowAtFirst(policy.sampler, quick=1)
    turns = episode(agent, replace(policy, sampler=slow)).turns
    assert (slow.calls, [turn.message["content"] for turn in turns]) == (3, ["one", "two"])


def test_what_is_unanswered_when_the_agent_returns_is_not_trained():
    policy = scripted_policy("seen", "<shout>open", template=PLAIN)
    slow = SlowAtFirst(policy.sampler, quick=2)

    async def agent(task, chat):
        ask(chat)
        body, url = (
            json.dumps({"model": "m", "messages": HI, "tools": SHOUT}),
            urlsplit(chat.base_url),
        )
        head = f"Host: a\r\nX-Api-Key: {chat.api_key}\r\nContent-Length: {len(body)}\r\n\r\n"
        agent.socket = socket.create_connection((url.hostname, url.port))
        agent.socket.sendall(f"POST /v1/chat/completions HTTP/1.1\r\n{head}{body}".encode())
        while slow.calls < 3:
            await asyncio.sleep(0.01)
        return 0

    assert len(episode(agent, replace(policy, sampler=slow)).turns) == 1
    with agent.socket:
        assert b" 401 " in agent.socket.recv(100)


def test_a_malformed_call_goes_back_to_the_model_and_not_to_the_client():
    def agent(task, chat):
        [call] = ask(chat, tools=SHOUT).choices[0].message.tool_calls
        return float(call.function.name == "shout")

    broken = '<tool_call>{"name": "shout", oops}</tool_call>'
    policy = scripted_policy(broken, CALLS[HERMES], template=HERMES, context_tokens=2048)
    done = episode(agent, policy)
    assert "Error: the call is not valid JSON" in policy.codec.decode(done.turns[1].context_ids)
    assert (done.turns[1].parent, done.metrics["malformed_calls"]) == (0, 1)
    assert [turn.is_trainable for turn in done.turns] == [False, True]


def uses_the_tool(task, chat):
    return float(bool(ask(chat, tools=SHOUT).choices[0].message.tool_calls))


@pytest.mark.parametrize("settings", [{"evaluation": True}, {"repairs": 0}])
def test_without_repairs_a_malformed_call_earns_its_own_reward(settings):
    policy = scripted_policy("<shout>open", CALLS[PLAIN], template=PLAIN, context_tokens=2048)
    done = episode(uses_the_tool, policy, **settings)
    assert (done.reward, [turn.train for turn in done.turns]) == (0, [True])


def test_a_malformed_call_with_no_room_for_a_repair_goes_to_the_client():
    policy = scripted_policy("<shout>open", template=PLAIN, context_tokens=2048)
    first = episode(uses_the_tool, policy).turns[0]
    room = len(first.context_ids) + len(first.sampled_ids) + 1
    done = episode(uses_the_tool, replace(policy, context_tokens=room))
    assert (done.reward, [turn.train for turn in done.turns]) == (0, [True])


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ({"messages": []}, 400, "messages"),
        ({"messages": IMAGE}, 400, "messages.0.content: .*in the request, as base64"),
        ({"temperature": -1}, 400, "temperature must be"),
        ({"response_format": {"type": "grammar"}}, 400, "response_format"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"messages": [{"role": "user", "content": "x" * 600}]}, 400, "the context holds 512"),
        ({"messages": [{"role": "user", "content": "x" * 5000}]}, 413, "4,096 bytes"),
    ],
)
def test_a_bad_request_is_refused_and_the_episode_goes_on(options, status, message):
    def agent(task, chat):
        with pytest.raises(openai.APIStatusError, match=message) as refusal:
            ask(chat, **options)
        ask(chat)
        return refusal.value.status_code

    assert episode(agent, scripted_policy(), max_body_mib=4096 / 2**20).reward == status


def test_a_samplers_failure_is_never_a_reward():
    def agent(task, chat):
        with pytest.raises(openai.InternalServerError):
            ask(chat)
        return 0

    [done] = episodes(agent, scripted_policy(RuntimeError("broken")))
    assert done.failure.cause == "RuntimeError"
    with pytest.raises(ProcessDiedError):
        episodes(agent, scripted_policy(ProcessDiedError("sampler", "killed")))


def test_a_refusal_that_the_agent_catches_is_counted():
    def agent(task, chat):
        with pytest.raises(openai.BadRequestError):
            ask(chat, response_format={"type": "grammar"})
        ask(chat)
        return 0

    done = episode(agent, scripted_policy("a"))
    assert done.metrics == {"refused_calls": 1}


def test_an_agent_that_gives_up_at_a_refusal_gets_no_reward():
    def agent(task, chat):
        ask(chat)
        with pytest.raises(openai.BadRequestError):
            ask(chat, response_format={"type": "grammar"})
        return 0

    [done] = episodes(agent, scripted_policy("a"))
    assert "refused the agent's last call" in done.failure.detail
    assert "response_format" in done.failure.detail


@pytest.mark.parametrize(
    "greedy", [{"temperature": 0}, {"temperature": 1e-60}, {"top_p": 0}, {"top_k": 1}]
)
def test_a_greedy_request_is_sampled_in_training_and_not_in_evaluation(greedy):
    def agent(task, chat):
        return len(ask(chat, max_tokens=20, extra_body=greedy).choices)

    [trained] = episode(agent, scripted_policy()).turns
    assert trained.settings == replace(SETTINGS, max_new_tokens=20)
    [held_out] = episode(agent, scripted_policy(), evaluation=True).turns
    assert held_out.settings.is_greedy
    assert held_out.settings.temperature in (0, SETTINGS.temperature)


def judge(chat, **options):
    """As careful programs do, it takes an error for a score."""
    try:
        return float(ask(chat, model="gpt-4.1", **options).choices[0].message.content)
    except openai.APIError:
        return 0.5


def judges_last(task, chat):
    ask(chat)
    return judge(chat)


def judges_first(task, chat):
    score = judge(chat)
    with suppress(openai.APIError):
        ask(chat)
    return score


def judges_meanwhile(task, chat):
    with ThreadPoolExecutor(2) as threads:
        threads.submit(ask, chat)
        return threads.submit(judge, chat).result()


def judges_by_a_grammar(task, chat):
    score = judge(chat, response_format={"type": "grammar"})
    with suppress(openai.APIError):
        ask(chat)
    return score


async def judges_before_chat(task, chat):
    score = judge(chat)
    await chat.complete(HI)
    return score


@pytest.mark.parametrize("models", [(), ("m",)])
@pytest.mark.parametrize(
    "agent", [judges_last, judges_first, judges_meanwhile, judges_by_a_grammar, judges_before_chat]
)
def test_a_call_for_a_second_model_fails_the_episode_even_if_caught(agent, models):
    policy = scripted_policy("1")
    [done] = episodes(agent, policy, models=models)
    assert (done.reward, done.failure.cause) == (None, "SecondModelError")
    assert re.search("gpt-4.1.*gateway.models", done.failure.detail)
    assert len(policy.sampler.requests) <= 1 + (agent is judges_before_chat and not models)


def test_names_that_the_user_lists_are_all_the_policys():
    def agent(task, chat):
        return len([ask(chat, model=name) for name in ("claude-big", "claude-small", "policy")])

    assert len(episode(agent, scripted_policy(), models=("claude-*",)).turns) == 3


@pytest.mark.parametrize("words", [999, 9999], ids=["context", "body"])
def test_an_overflow_that_ends_the_agent_gets_the_groups_lowest_reward(words):
    rewards = iter([None, 0.25, 1.0])

    def agent(task, chat):
        ask(chat)
        return next(rewards) or ask(chat, [{"role": "user", "content": "x y " * words}])

    [group] = grade_overflows(
        [Group(episodes(agent, scripted_policy(), 3, max_body_mib=9000 / 2**20))]
    )
    assert sorted((e.reward, e.overflowed, len(e.turns)) for e in group.episodes) == [
        (0.25, False, 1),
        (0.25, True, 1),
        (1.0, False, 1),
    ]


def test_an_outgrown_context_can_be_graded():
    def agent(task, chat):
        ask(chat)
        [choice] = ask(chat, [{"role": "user", "content": "x y " * 999}]).choices
        return float(choice.finish_reason == "length")

    done = episode(agent, scripted_policy("a"), empty_reply_when_full=True)
    assert (done.status, done.reward, len(done.turns)) == ("truncated", 1, 1)


@pytest.mark.parametrize("exempt", ["", "example.com", "*"])
@pytest.mark.parametrize("kind", [openai.OpenAI, anthropic.Anthropic])
def test_a_client_reaches_the_gateway_and_not_the_proxy(kind, exempt, monkeypatch):
    def agent(task, chat):
        api = client(chat, kind, timeout=5, max_retries=0)
        create = api.chat.completions.create if kind is openai.OpenAI else api.messages.create
        create(model="m", messages=HI, max_tokens=9)
        return float(bool(urllib.request.proxy_bypass("example.com")))

    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("NO_PROXY", exempt)
        assert episode(agent, scripted_policy()).reward == bool(exempt)
        assert select.select([proxy], [], [], 0)[0] == []


@pytest.mark.parametrize(("given", "traces"), [(None, False), ("0", True)])
def test_the_agents_sdk_traces_an_episode_only_if_the_user_asks(given, traces, monkeypatch):
    def agent(task, chat):
        ask(chat)
        return not isinstance(DefaultTraceProvider().create_trace("episode"), NoOpTrace)

    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", given or "")
    if given is None:
        monkeypatch.delenv("OPENAI_AGENTS_DISABLE_TRACING")
    assert episode(agent, scripted_policy()).reward == traces
