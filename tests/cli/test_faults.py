"""Whole runs in which processes die, block, or are told to stop."""

import os
import signal
import subprocess

import psutil
import pytest

from tests.support.chaos import Chaos, Kill, write_chaos_job
from tests.support.jobs import AGENT, command, read_lines, run, write_job

pytestmark = pytest.mark.slow

MISBEHAVING = """
import ctypes, re
async def solve(task, chat):
    reward = await behave(task, chat)
    if task["answer"] == "7":
        re.match("(a+)+$", "a" * 99 + "!")  # holds the interpreter's lock, not just the loop
    if task["answer"] == "8":
        ctypes.string_at(0)
    return reward
"""


@pytest.fixture(scope="module")
def job(tiny, tmp_path_factory):
    return write_chaos_job(tmp_path_factory.mktemp("chaos"), tiny("qwen3"))


@pytest.fixture(scope="module")
def unbroken(job):
    return Chaos(job, job.with_name("unbroken")).run([])


def test_a_run_survives_each_kind_of_death_unchanged(job, unbroken, tmp_path):
    kills = [Kill("worker", 1, 0.1), Kill("sampler", 3, 0.1), Kill("trainer", 5, None)]
    broken = Chaos(job, tmp_path / "run").run([*kills, Kill("driver", 9, None)])
    broken.assert_equals(unbroken)
    log = broken.log.read_text()
    remedies = ("it is replaced", "samplers are replaced", "from the last checkpoint", "Resuming")
    assert [log.count(remedy) for remedy in remedies] == [1, 1, 1, 1]
    assert "Traceback" not in log


@pytest.mark.extended
def test_ctrl_c_and_sigterm_save_the_last_step(job, unbroken, tmp_path):
    words = command(job, f"run.dir={tmp_path / 'run'}", "run.save_every=0")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A terminal sends Ctrl-C to the whole group.
    for step, send, number in ((3, os.killpg, signal.SIGINT), (7, os.kill, signal.SIGTERM)):
        with psutil.Popen(words, start_new_session=True, **pipes) as driver:
            next(line for line in driver.stdout if line.startswith(f"step {step}/"))
            send(driver.pid, number)
            _, errors = driver.communicate(timeout=120)
        assert errors == "agentic_rl: error: stopped on request; the same command resumes\n"
        last = read_lines(tmp_path / "run/metrics.jsonl")[-1]["step"]
        assert (tmp_path / f"run/checkpoints/step_{last:06d}/state.json").exists()
    Chaos(job, tmp_path / "run").run([]).assert_equals(unbroken)


@pytest.mark.extended
def test_an_agent_that_blocks_or_crashes_fails_only_its_own_episode(tiny, tmp_path):
    agent = AGENT.replace("solve", "behave") + MISBEHAVING
    job = write_job(tmp_path, tiny(), agent, guards={"max_failure_rate": 0.9}, run={"steps": 1})
    with psutil.Popen(
        command(job, "agent.timeout_s=5"), stdout=subprocess.PIPE, text=True
    ) as driver:
        next(line for line in driver.stdout if line.startswith("step 0/"))
        driver.terminate()
    blocked, crashed, sound = read_lines(tmp_path / "run/eval/step_000000.jsonl")
    assert (blocked["failure"]["cause"], crashed["failure"]["cause"]) == ("blocked", "crashed")
    assert 'agent.py", line 13' in blocked["failure"]["detail"]
    assert 'agent.py", line 15' in crashed["failure"]["detail"]
    assert not sound["failure"]


@pytest.mark.extended
def test_a_run_that_stops_on_failures_keeps_its_training(tiny, tmp_path):
    agent = AGENT.replace("    messages =", '    assert task["answer"] < "4"\n    messages =')
    job = write_job(
        tmp_path, tiny(), agent, data={"eval": None, "shuffle": False}, run={"steps": 3}
    )
    assert "8 of 8 episodes failed in step 3" in run(job, status=1).stderr
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step_000002"]
