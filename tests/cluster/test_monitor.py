import os
import subprocess
import sys
import time

import psutil
import pytest

from agentic_rl.cluster.monitor import Member, Monitor, Stack, describe
from agentic_rl.runtime import heartbeat

# Does what each line of its input says, and answers when it has.
PUPPET = """
import os, subprocess, sys
from agentic_rl.runtime import heartbeat

def wait_for_orders():
    for line in sys.stdin:
        exec(line)
        print(flush=True)

heartbeat.attach()
wait_for_orders()
"""
RANK = Member("trainer", 3)


@pytest.fixture
def puppet(tmp_path):
    environment = os.environ | {heartbeat.FILE_VARIABLE: str(RANK.file(tmp_path))}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with psutil.Popen([sys.executable, "-c", PUPPET], env=environment, **pipes) as process:

        def order(line):
            print(line, file=process.stdin, flush=True)
            return process.stdout.readline()

        order("pass")
        yield process, order
        Monitor(tmp_path).end([RANK])


@pytest.mark.slow
def test_beats_and_bytes_are_progress_and_spinning_is_not(puppet, tmp_path):
    (_, order), monitor, unborn = puppet, Monitor(tmp_path), Member("sampler", 0)

    def is_stalled_after(line):
        while not monitor.stalled([RANK]):
            time.sleep(0.1)
        order(line)
        time.sleep(0.3)
        return bool(monitor.stalled([RANK]))

    assert not is_stalled_after("heartbeat.beat()")
    assert not is_stalled_after(f"open({str(tmp_path / 'shard')!r}, 'wb').write(bytes(2**24))")
    assert is_stalled_after("sum(range(10**6))")
    assert monitor.stalled([unborn]) == {unborn}


@pytest.mark.slow
def test_a_frozen_process_shows_its_stack_and_ends_with_its_children(puppet, tmp_path):
    (process, order), monitor = puppet, Monitor(tmp_path)
    order("subprocess.Popen(['/bin/sleep', '600'], env={})")
    [child] = process.children()
    process.suspend()
    while process.status() != psutil.STATUS_STOPPED:
        time.sleep(0.01)

    [stack] = monitor.stacks([RANK])
    assert stack.place.endswith(f"pid {process.pid}")
    title, outer, inner = stack.text.splitlines()
    assert title.endswith(", frozen")
    assert (outer.split()[-1], inner.split()[-1]) == ("<module>", "wait_for_orders")

    monitor.end([RANK])
    assert process.wait(60) == -9
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE


def test_a_thousand_ranks_take_two_stacks_and_the_odd_one_comes_first():
    stacks = [
        Stack(Member("trainer", n), f"pid {n}", "in loss" if n == 7 else "in all_reduce")
        for n in reversed(range(1000))
    ]
    assert describe(stacks).splitlines() == [
        "trainer 7 (pid 7): in loss",
        "trainer 0-6, 8-999 (999 processes): in all_reduce",
    ]


@pytest.mark.slow
def test_a_stuck_command_shows_its_stack_and_exits_but_an_idle_one_does_not():
    code = """if True:
        import sys, time
        from agentic_rl.cluster.monitor import exiting_if_stuck

        def dead_mount():
            time.sleep(600)

        with exiting_if_stuck("driver", 0.5) as working:
            time.sleep(2)
            print("work begins", file=sys.stderr, flush=True)
            with working.running():
                dead_mount()
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 1
    idle, stuck = result.stderr.split("work begins")
    assert "no progress" not in idle
    # Perhaps twice: at so short a limit, one new page of memory counts as progress.
    assert "the driver made no progress for 0.5 s" in stuck
    assert "in dead_mount\n" in result.stderr
    assert "the driver is stuck" in result.stderr
