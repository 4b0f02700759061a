import asyncio
import math
import re
import sys
import threading
import time

import numpy as np
import pytest

from agentic_rl.agents.function import FunctionRunner
from agentic_rl.errors import ProcessDiedError, UserError
from agentic_rl.runtime import service_calls
from tests.support.scripted import group_request, scripted_policy

HI = [{"role": "user", "content": "hi"}]


def run(agent, policy=None, size=2, timeout_s=30, max_episodes=8):
    runner = FunctionRunner(agent, policy or scripted_policy(), timeout_s, max_episodes)
    [group] = asyncio.run(runner.run([group_request(7, size)]))
    return group.episodes


def returning(value):
    async def agent(task, chat):
        await chat.complete(HI)
        return value

    return agent


@pytest.mark.parametrize("reward", [1, True, 0.5, np.float32(0.5), np.bool_(False)])
def test_any_number_is_a_reward(reward):
    episode = run(returning(reward))[0]
    assert (episode.status, episode.reward, episode.group) == ("ok", float(reward), 7)


@pytest.mark.parametrize("reward", [None, math.nan, math.inf, "1", [1], 1e308, -1e39])
def test_anything_else_is_a_failure_and_not_a_zero(reward):
    episode = run(returning(reward))[0]
    assert (episode.status, episode.reward) == ("failed", None)
    assert repr(reward) in episode.failure.detail


async def divides_by_zero():
    return 1 / 0


async def exits():
    sys.exit(3)


async def exits_in_a_task():
    await asyncio.create_task(exits())


async def cancels():
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (divides_by_zero, "ZeroDivisionError"),
        (exits, "SystemExit"),
        (exits_in_a_task, "RuntimeError"),
        (cancels, "CancelledError"),
        (lambda: asyncio.sleep(600), "timeout"),
    ],
)
def test_a_fault_fails_only_its_own_episode(fault, cause):
    faults = [None, fault]

    async def agent(task, chat):
        if happens := faults.pop():
            await happens()
        return await returning(1)(task, chat)

    first, second = run(agent, timeout_s=1)
    assert (first.failure.cause, second.status) == (cause, "ok")
    ours = set(re.findall(r'agents/function.py", line \d+, in (\w+)', first.failure.detail))
    # A task that the agent starts runs inside these two.
    assert ours == ({"_charged", "_step_through"} if fault is exits_in_a_task else set())


def test_a_sampler_error_cannot_be_turned_into_a_reward():
    async def agent(task, chat):
        try:
            await chat.complete(HI)
        except RuntimeError:
            return 0.0

    episode = run(agent, scripted_policy(RuntimeError("the engine broke")))[0]
    assert "the engine broke" in episode.failure.detail


def test_a_reward_without_a_model_call_is_a_failure():
    async def agent(task, chat):
        return 1.0

    assert run(agent)[0].failure.cause == "no_model_call"


def test_members_get_their_own_task_and_seed_and_wait_for_a_place():
    async def agent(task, chat):
        task.pop("question")
        return await returning(1)(task, chat)

    policy = scripted_policy([70, 71])
    episodes = run(agent, policy, size=6, max_episodes=3)
    assert [(e.status, e.task) for e in episodes] == [("truncated", {"question": "question 7"})] * 6
    assert len({request.seed for request in policy.sampler.requests}) == 6
    assert policy.sampler.most_at_once == 3


def test_every_call_names_its_group_for_routing():
    policy = scripted_policy()
    run(returning(1), policy)
    assert [request.group for request in policy.sampler.requests] == [7, 7]


def test_time_that_one_episode_holds_the_loop_is_not_counted_against_the_others():
    async def hog():
        for _ in range(99):
            time.sleep(0.4)
            await asyncio.sleep(0)

    faults = [None, hog]

    async def agent(task, chat):
        if happens := faults.pop():
            await asyncio.create_task(happens())
        for _ in range(5):
            await chat.complete(HI)
        return 1

    first, second = run(agent, timeout_s=1)
    assert (first.failure.cause, second.status) == ("timeout", "ok")


def test_graders_that_hang_on_threads_hold_up_no_other_episode():
    ending, hangs = threading.Event(), [False] + [True] * 64

    async def agent(task, chat):
        await asyncio.to_thread(ending.wait if hangs.pop() else lambda: None)
        return await returning(1)(task, chat)

    threading.Timer(2, ending.set).start()
    statuses = [episode.status for episode in run(agent, size=65, timeout_s=1, max_episodes=65)]
    assert statuses == ["failed"] * 64 + ["ok"]


def test_a_samplers_death_is_no_episodes_failure():
    with pytest.raises(ProcessDiedError):
        run(returning(1), scripted_policy(ProcessDiedError("sampler", "killed")))


@pytest.mark.parametrize("total", ["score", "reward", "Total", "overall", "final_reward"])
def test_a_total_beside_other_keys_is_refused_with_the_remedy(total):
    [failure] = (e.failure for e in run(returning({total: 0.04, "pred": "7"}), size=1))
    assert f"{total!r} looks like their total. Return that value alone" in failure.detail
    assert run(returning({total: 0.04}), size=1)[0].reward == 0.04
    assert run(returning({"format_score": 1, "length_reward": 2}), size=1)[0].reward == 3


def test_an_integer_too_large_for_a_float_gets_the_same_error():
    assert "at most 1e+38" in run(returning(10**400), size=1)[0].failure.detail


async def asks_the_model(chat):
    await asyncio.gather(chat.complete(HI), chat.complete(HI))


async def grades_on_a_thread(chat):
    def grade():
        with service_calls.waiting():
            time.sleep(1.5)

    await asyncio.to_thread(grade)


def with_a_queue():
    """Its first two requests wait for longer than the tests' time limit."""
    policy, delays = scripted_policy(), [1.5, 1.5]
    sample = policy.sampler.sample

    async def queued(request):
        await asyncio.sleep(delays.pop() if delays else 0)
        return await sample(request)

    policy.sampler.sample = queued
    return policy


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wait", "policy"), [(asks_the_model, with_a_queue), (grades_on_a_thread, scripted_policy)]
)
@pytest.mark.parametrize(("own_s", "status"), [(0, "ok"), (1.3, "failed")])
def test_only_the_agents_own_time_counts_and_overlapping_waits_count_once(
    wait, policy, own_s, status
):
    async def agent(task, chat):
        await wait(chat)
        await asyncio.sleep(own_s)
        return await returning(1)(task, chat)

    assert run(agent, policy(), size=1, timeout_s=1)[0].status == status


@pytest.mark.slow
def test_an_agent_that_is_always_waiting_still_ends(monkeypatch):
    async def ask(chat):
        while True:
            await chat.complete(HI)

    async def agent(task, chat):
        await asyncio.gather(ask(chat), ask(chat))

    monkeypatch.setattr(service_calls, "FREE_CALLS", 5)
    [episode] = run(agent, size=1, timeout_s=2)
    assert (episode.failure.cause, len(episode.turns) >= 5) == ("timeout", True)


def test_an_outage_that_the_agent_swallows_fails_only_its_episode_or_stops_the_run():
    errors = [None, OSError("the service is down")]

    async def agent(task, chat):
        if error := errors.pop():
            await asyncio.to_thread(service_calls.noted_outage, error)
        return await returning(0)(task, chat)

    assert [episode.status for episode in run(agent)] == ["failed", "ok"]
    errors.append(UserError("the key is refused"))
    with pytest.raises(UserError):
        run(agent, size=1)


LONG = [{"role": "user", "content": "x" * 999}]


@pytest.mark.parametrize(
    ("prompts", "reply", "cause"),
    [
        ([HI, LONG], "hello", "context_overflow"),
        ([HI], [70] * 512, "context_overflow"),  # the reply took the rest
        ([HI], [70] * 8, "ValueError"),
        ([HI, LONG, HI], "hello", "ValueError"),  # it shortened its history and went on
        ([LONG], "hello", "ContextFullError"),  # the model has done nothing yet
    ],
)
def test_a_failure_is_an_overflow_if_the_latest_call_filled_the_context(prompts, reply, cause):
    async def agent(task, chat):
        for messages in prompts:
            reply = await chat.complete(messages)
        return float(reply.text)

    assert run(agent, scripted_policy(reply), size=1)[0].failure.cause == cause


def test_greedy_replies_and_those_with_train_false_are_recorded_but_not_trainable():
    async def agent(task, chat):
        for options in ({}, {"temperature": 0}, {"temperature": 1e-6}, {"train": False}):
            await chat.complete(HI, **options)
        return chat.evaluating

    [episode] = run(agent, size=1)
    assert [turn.is_trainable for turn in episode.turns] == [True, False, False, False]
    assert episode.reward == 0
