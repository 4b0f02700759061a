import asyncio
import socket
import time
from contextlib import suppress
from email.utils import formatdate

import pytest

from agentic_rl.agents.dialogue import ApiDownError, ContextFullError, RefusedCallError
from agentic_rl.agents.function import FunctionRunner
from agentic_rl.errors import UserError
from agentic_rl.runtime.response_cache import ResponseCache
from agentic_rl.services.api import ApiSettings
from agentic_rl.services.pacing import ApiConfig
from agentic_rl.services.providers import Endpoint
from tests.support.remote import HI, ask, policy
from tests.support.scripted import group_request
from tests.support.services import completion, refusal, service

pytestmark = pytest.mark.usefixtures("no_backoff")

QUOTA = "You exceeded your current quota, please check your plan and billing details. "
DASHSCOPE = "https://help.aliyun.com/zh/model-studio/error-code#token-limit"


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (refusal(401, "Incorrect key sk-secret"), "refuses the key"),
        (refusal(400, "API key not valid. Please pass a valid API key."), "refuses the key"),
        (refusal(400, "Model Not Exist"), "does not know the model m"),
        (refusal(400, "The supported API model names are a, b, but you passed m"), "retired"),
        (refusal(400, "Access denied", code="Arrearage"), "out of credit"),
        (refusal(403, "Exhausted", code="AllocationQuota.FreeTierOnly"), "out of credit"),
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
        (refusal(400, "This model's maximum context length is 9"), ContextFullError, 2),
        (refusal(429, "slow down"), ApiDownError, 3),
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


@pytest.mark.parametrize("status", [400, 403])
def test_a_first_refusal_stops_the_run_only_if_the_plainest_call_is_refused_too(status):
    def picky(body):
        return refusal(status, "Content risk") if body["messages"] == HI else completion("a")

    with service(picky) as (url, heard):
        model = policy(url)
        for _ in range(2):
            with pytest.raises(RefusedCallError, match="Content risk"):
                ask(model)
    assert len(heard) == 3
    with service(lambda _: refusal(status, "unheard-of words")) as (url, heard):
        model = policy(url)
        for _ in range(2):
            with pytest.raises(UserError, match=r"refuses .* for the model m.*unheard-of"):
                ask(model)
    assert len(heard) == 2


@pytest.mark.parametrize(("said", "answered"), [(QUOTA + DASHSCOPE, 0), (QUOTA, 1)])
def test_a_throttle_worded_as_a_lack_of_credit_is_retried_until_it_lasts(said, answered):
    throttle = refusal(429, said, code="insufficient_quota")
    answers = iter([completion("a")] * answered + [throttle] * 2 + [completion("a")])
    with service(lambda _: next(answers, throttle)) as (url, heard):
        model = policy(url, max_attempts=3)
        assert [ask(model).reply.text for _ in range(answered + 1)] == ["a"] * (answered + 1)
        with pytest.raises(UserError, match="out of credit"):
            ask(model)
    assert len(heard) == answered + 6


def test_openais_lack_of_credit_stops_a_run_under_way_at_once():
    broke = refusal(429, QUOTA + "https://platform.openai.com/docs", code="insufficient_quota")
    answers = iter([completion("a"), broke])
    with service(lambda _: next(answers)) as (url, _):
        ask(model := policy(url))
        with pytest.raises(UserError, match="out of credit"):
            ask(model)


def test_a_throttled_call_keeps_its_place_while_others_get_through():
    def answer(_):
        if len(heard) > 6:
            return completion("a")
        model.api.usage["calls"] += 1  # as another episode's answer would
        return refusal(429, "slow down")

    with service(answer) as (url, heard):
        model = policy(url, max_attempts=2)
        assert ask(model).reply.text == "a"


def test_the_time_limit_leaves_room_for_a_long_thought():
    endpoint = Endpoint("http://localhost")
    assert ApiSettings("m", endpoint).timeout_for(32768) > 32768 / 20
    assert ApiSettings("m", endpoint, limits=ApiConfig(timeout_s=5)).timeout_for(32768) == 5


def test_a_large_limit_does_not_use_up_a_minutes_tokens(monkeypatch):
    with service(lambda _: completion("a")) as (url, _):
        model, reserved = policy(url), []
        start = model.api._pacer.start
        monkeypatch.setattr(model.api._pacer, "start", lambda n: reserved.append(n) or start(n))
        ask(model, limit=32768), ask(model, limit=32768)
    assert reserved[1] < 100 < reserved[0] < 2000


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


def test_a_call_that_never_returns_is_an_outage():
    async def agent(task, chat):
        with suppress(Exception):
            await chat.complete(HI)
        return 0

    with service(lambda _: time.sleep(1) or completion("a")) as (url, _):
        runner = FunctionRunner(
            agent, policy(url, max_concurrency=1, timeout_s=0.05, max_attempts=2), 60, 2
        )
        [group] = asyncio.run(runner.run([group_request(0, size=2)]))
    assert [episode.failure.cause for episode in group.episodes] == ["ApiDownError"] * 2


def test_a_saved_reply_serves_only_the_same_model_settings_and_draw(tmp_path):
    cache = ResponseCache(tmp_path / "memo.db")
    with service(lambda _: completion(str(len(heard)))) as (url, heard):
        same = policy(url, cache=cache)
        replies = [ask(same), ask(same), ask(policy(url, "other", cache))]
        replies += [ask(same, seed=1), ask(same, temperature=0.5)]
        replies += [ask(policy(url, cache=cache, extra_body={"seed": 1}))]
    assert [exchange.reply.text for exchange in replies] == list("112345")


def test_other_weights_under_the_same_name_are_asked_anew(tmp_path):
    cache, replies = ResponseCache(tmp_path / "memo.db"), []
    with service(lambda _: completion(models[0]["root"]), models := [{}]) as (url, heard):
        for root in ("step_1", "step_2", "step_1"):
            models[0] = {"id": "m", "root": root}
            replies.append(ask(policy(url, cache=cache)).reply.text)
    assert (replies, len(heard)) == (["step_1", "step_2", "step_1"], 2)


def test_an_odd_reply_is_kept_and_a_403_then_concerns_one_call():
    odd = completion("\ud83d")[1] | {"usage": {"completion_tokens": None}}
    answers = iter([(200, odd), refusal(403, "flagged")])
    with service(lambda _: next(answers)) as (url, _):
        model = policy(url)
        assert ask(model).reply.text == "\ud83d"
        with pytest.raises(RefusedCallError):
            ask(model)
