"""Whole runs in which processes die, freeze, block, or are told to stop."""

import os
import signal
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

from agentic_rl.cluster.reaper import living
from tests.support.chaos import Chaos, Fault, write_chaos_job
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
    return write_chaos_job(tmp_path_factory.mktemp("chaos"), tiny("qwen3"), steps=34)


@pytest.fixture(scope="module")
def unbroken(job):
    return Chaos(job, job.with_name("unbroken")).run([])


def test_a_run_survives_each_kind_of_fault_unchanged(job, unbroken, tmp_path):
    faults = [
        *(Fault(kind, who, 0.1) for kind in ("kill", "freeze") for who in ("worker", "sampler")),
        Fault("kill", "trainer", None),
        Fault("freeze", "trainer", 0.1),
        Fault("stick", "trainer"),
        Fault("damage", delay_s=None),
        Fault("fill"),
    ]
    (scratch := tmp_path / ("long" * 30)).mkdir()

    broken = Chaos(job, tmp_path / "run", TMPDIR=str(scratch)).run(faults)

    assert broken.injected == faults
    broken.assert_equals(unbroken)
    log = broken.log.read_text()
    expected = {
        "it is replaced": 2,
        "samplers are replaced": 2,
        "restarting from the last checkpoint": 2,
        "a rollout worker made no progress": 1,
        "a sampler made no progress": 1,
        "the trainer made no progress": 2,
        ", frozen\n": 3,
        "as the run was stopping": 1,
        "Resuming": 3,
    }
    assert {said: log.count(said) for said in expected} == expected, log
    assert "sitecustomize.py" in log  # where the blocked trainer was
    assert "Traceback" not in log
    assert "no progress" not in unbroken.log.read_text()
    assert not [*scratch.glob("agentic_rl-*"), *scratch.glob("ray")]


def signal_every_process(pid, number):
    """As a scheduler does, with the driver last, and twice as if a script had passed it on."""
    for process in living():
        if process.variables.get("CHAOS_MARK") == "ctrl-c" and process.pid != pid:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    for _ in range(2):
        os.kill(pid, number)
        time.sleep(0.05)


def test_ctrl_c_and_sigterm_save_the_last_step(job, unbroken, tmp_path):
    words = command(job, f"run.dir={tmp_path / 'run'}", "run.save_every=0")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    pipes["env"] = os.environ | {"CHAOS_MARK": "ctrl-c"}  # which the job's agent reads
    # A terminal sends Ctrl-C to the whole group.
    stops = (3, os.killpg, signal.SIGINT), (7, signal_every_process, signal.SIGTERM)
    for step, send, number in stops:
        with psutil.Popen(words, start_new_session=True, **pipes) as driver:
            next(line for line in driver.stdout if line.startswith(f"step {step}/"))
            send(driver.pid, number)
            _, errors = driver.communicate(timeout=120)
        assert errors == "agentic_rl: stopped on request; the same command resumes\n"
        assert driver.returncode == 75
        last = read_lines(tmp_path / "run/metrics.jsonl")[-1]["step"]
        assert (tmp_path / f"run/checkpoints/step_{last:06d}/state.json").exists()
    Chaos(job, tmp_path / "run").run([]).assert_equals(unbroken)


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


def test_a_run_that_stops_on_failures_keeps_its_training(tiny, tmp_path):
    agent = AGENT.replace("    messages =", '    assert task["answer"] < "4"\n    messages =')
    job = write_job(
        tmp_path, tiny(), agent, data={"eval": None, "shuffle": False}, run={"steps": 3}
    )
    assert "8 of 8 episodes failed in step 3" in run(job, status=1).stderr
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step_000002"]
