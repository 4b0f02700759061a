import asyncio
import socket
import time
from contextlib import suppress
from email.utils import formatdate

import pytest

from agentic_rl.agents.dialogue import ApiDownError, ContextFullError, RefusedCallError
from agentic_rl.agents.function import FunctionRunner
from agentic_rl.agents.remote import api as module
from agentic_rl.agents.remote.api import Api, ApiSettings
from agentic_rl.agents.remote.dialogue import RemotePolicy
from agentic_rl.agents.remote.pacing import Limits
from agentic_rl.core.errors import UserError
from agentic_rl.core.memo import Memo
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.gateway.anthropic_messages import Messages
from agentic_rl.gateway.openai_completions import ChatCompletion
from tests.support.scripted import group_request
from tests.support.services import completion, service

HI = [{"role": "user", "content": "hi"}]


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr(module, "FIRST_DELAY_S", 0.001)


def policy(url, model="m", memo=None, **settings):
    return RemotePolicy(Api(ApiSettings(model, url, "sk-secret", **settings), memo, print))


def ask(model, seed=0, **sampling):
    return asyncio.run(model.dialogue(seed, 0).reply(HI, [], SamplingSettings(9, **sampling)))


def refusal(status, message, **fields):
    return status, {"error": {"message": message, **fields}}


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (refusal(401, "Incorrect key sk-secret"), "refuses the key"),
        (refusal(400, "API key not valid. Please pass a valid API key."), "refuses the key"),
        (refusal(400, "Model Not Exist"), "does not know the model m"),
        (refusal(404, "no"), "does not know the model m"),
        (refusal(429, "quota", code="insufficient_quota"), "out of credit"),
    ],
)
def test_a_hopeless_error_ends_all_calls(answer, cause):
    with service(lambda _: answer) as (url, heard):
        model = policy(url)
        for _ in range(2):
            with pytest.raises(UserError, match=cause) as raised:
                ask(model)
    assert (len(heard), "sk-secret" in str(raised.value)) == (1, False)


@pytest.mark.parametrize(
    ("answer", "error", "calls"),
    [
        (refusal(400, "This model's maximum context length is 9"), ContextFullError, 1),
        (refusal(400, "Content risk"), RefusedCallError, 1),
        (refusal(503, "busy"), ApiDownError, 3),
        (
            (200, {"choices": [{"message": {"content": "Th"}, "finish_reason": "abort"}]}),
            ApiDownError,
            3,
        ),
        ((200, {"choices": [{"finish_reason": "stop"}]}), ApiDownError, 3),
    ],
)
def test_other_errors_end_only_their_own(answer, error, calls):
    with service(lambda _: answer) as (url, heard), pytest.raises(error):
        ask(policy(url, max_attempts=3))
    assert len(heard) == calls


def test_a_url_where_nothing_listens():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match="cannot be reached"):
            ask(policy(f"http://127.0.0.1:{unused.getsockname()[1]}"))


def test_the_newer_name_for_the_limit_is_used_where_it_is_demanded():
    said = "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
    with service(lambda b: refusal(400, said) if "max_tokens" in b else completion("a")) as (
        url,
        heard,
    ):
        ask(policy(url))
    assert heard[-1][1]["max_completion_tokens"] == 9


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured_off_the_episodes_clock(as_date):
    def answer(_):
        times.append(time.time())
        wait = formatdate(times[0] + 3, usegmt=True) if as_date else 2
        return completion("a") if times[1:] else (429, {}, {"Retry-After": wait})

    async def agent(task, chat):
        return len((await chat.complete(HI)).text)

    times = []
    with service(answer) as (url, _):
        runner = FunctionRunner(agent, policy(url), timeout_s=1.9, max_episodes=1)
        [group] = asyncio.run(runner.run([group_request(0, size=1)]))
    assert (group.rewards, times[1] - times[0] >= 2) == ([1], True)


def test_a_call_that_never_returns_ends_with_its_episode():
    async def agent(task, chat):
        with suppress(Exception):
            await chat.complete(HI)
        return 0

    with service(lambda _: time.sleep(1) or completion("a")) as (url, _):
        runner = FunctionRunner(agent, policy(url, limits=Limits(1)), 0.2, 2)
        [group] = asyncio.run(runner.run([group_request(0, size=2)]))
    assert [episode.failure.cause for episode in group.episodes] == ["timeout"] * 2


def test_a_saved_reply_serves_only_the_same_model_settings_and_draw(tmp_path):
    memo = Memo(tmp_path / "memo.db")
    with service(lambda _: completion(str(len(heard)))) as (url, heard):
        same = policy(url, memo=memo)
        replies = [ask(same), ask(same), ask(policy(url, "other", memo))]
        replies += [ask(same, seed=1), ask(same, temperature=0.5)]
    assert [exchange.reply.text for exchange in replies] == list("11234")


def test_an_odd_reply_is_kept_and_a_403_then_concerns_one_call():
    odd = completion("\ud83d")[1] | {"usage": {"completion_tokens": None}}
    answers = iter([(200, odd), refusal(403, "flagged")])
    with service(lambda _: next(answers)) as (url, _):
        model = policy(url)
        assert ask(model).reply.text == "\ud83d"
        with pytest.raises(RefusedCallError):
            ask(model)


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
