import asyncio

import psutil
import pytest

from agentic_rl.errors import UserError
from agentic_rl.hubs.registry import opened
from agentic_rl.testing import ScriptedModel
from tests.support.hubs import FOLDER, both_sets, episode, hub, play, said_to

pytestmark = pytest.mark.slow
TASK = {"prompt": "Double 21.", "system_prompt": "Be brief.", "answer": "42"}


@pytest.fixture(autouse=True)
def _library(needs_hub, tmp_path, monkeypatch):
    needs_hub("verifiers")
    monkeypatch.setenv("HOME", str(tmp_path))  # it keeps a folder for each episode there


def lookups(**keys):
    return hub("verifiers", "lookups", folder=FOLDER, **keys)


def test_a_finite_taskset_is_split_and_no_copy_of_a_held_out_row_is_trained():
    train, held_out = ([t["prompt"] for t in own] for own in both_sets(lookups(train_tasks="auto")))
    assert (len(train), len(set(held_out)), len({*train, *held_out})) == (14, 3, 10)


def test_rewards_metrics_and_faults_come_back(monkeypatch):
    for name in ("KEPT_API_KEY", "PASSED_API_KEY"):
        monkeypatch.setenv(name, "sk-9fQ2x7LmW4pZ8rT1")

    async def run():
        async with opened(lookups(pass_env="PASSED_API_KEY")) as environments:
            process = environments.train.program._process
            model = ScriptedModel("42")
            right = await episode(environments, TASK, model)
            assert (right.reward, right.metrics["right"], right.metrics["secrets"]) == (2, 1, 1)
            assert "Be brief." in model.prompts[0]
            assert "bash" not in model.prompts[0]

            files = psutil.Process(process.pid).num_fds()
            rewards = [(await episode(environments, TASK, r)).reward for r in ["41", "42"] * 10]
            assert rewards == [0, 2] * 10
            assert psutil.Process(process.pid).num_fds() < files + 10

            assert "the grader broke" in (await episode(environments, TASK, "raise")).failure.detail
            assert "process died" in (await episode(environments, TASK, "die")).failure.detail

    asyncio.run(run())


def test_a_grader_that_hangs_does_not_hold_up_later_episodes():
    config = lookups(timeout_s=8)

    async def run():
        async with opened(config) as environments:
            assert "process died" in (await episode(environments, TASK, "hang")).failure.detail
            environments.train.program._process.wait()
            environments.train.program._config = lookups()
            assert (await episode(environments, TASK, "42")).reward == 2

    asyncio.run(run())


def test_its_tools_are_called_until_the_turns_run_out():
    call = '<book_double>{"number": 21}</book_double>'
    config = lookups(options={"taskset": {"has_book": True}}, max_turns=3)
    solved, endless = play(config, (TASK, [call, "42"]), (TASK, call))
    assert (solved.reward, said_to(solved)[-1]) == (2, "it is 42")
    assert (endless.reward, len(endless.turns)) == (0, 3)


def test_a_role_that_runs_twice_gets_no_reward():
    [played] = play(lookups(options={"id": "best-of-n", "n": 2}), (TASK, "42"))
    assert "it ran 2 time(s)" in played.failure.detail


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"taskset": {"frist": 1}}, "hub.options: taskset.frist"),
        ({"agent": {"harness": {"id": "bash"}}}, r"set hub\.options\.agent\.runtime\.type"),
        ({"id": "user-sim"}, "exactly one of its roles"),
    ],
)
def test_what_would_be_unsafe_or_wrong_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        both_sets(lookups(options=options))
