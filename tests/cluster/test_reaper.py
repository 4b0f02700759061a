import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from agentic_rl.cluster.reaper import marks, reaper, reaping

pytestmark = pytest.mark.slow

# Prints the ids of children started in eight ways, and of a fork, which has the reaper's pipe.
START_CHILDREN = """
import os, subprocess, sys, time
from agentic_rl.cluster import reaper

def start_children():
    quiet, pids = {"stdout": subprocess.DEVNULL}, []
    for env in (None, {}):
        for session in (False, True):
            options = {"env": env, "start_new_session": session}
            pids.append(subprocess.Popen(["/bin/sleep", "600"], **options, **quiet).pid)
            shell = ["/bin/sh", "-c", "/bin/sleep 600 >/dev/null & echo $!"]
            pids.append(int(subprocess.check_output(shell, **options)))
    if not (fork := os.fork()):
        os.close(1)
        time.sleep(600)
    print(os.environ[reaper.FOLDER_VARIABLE], *pids, fork, flush=True)
    sys.stdin.readline()
"""


def start(code, **variables):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", START_CHILDREN + code]
    owner = subprocess.Popen(command, text=True, env=os.environ | variables, **pipes)
    folder, *pids = owner.stdout.readline().split()
    return owner, Path(folder), [psutil.Process(int(pid)) for pid in pids]


def alive(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize("is_killed", [False, True])
def test_every_child_ends_with_the_run_and_no_stranger_does(is_killed):
    owner, folder, children = start("with reaper.reaping(): start_children()")
    other, _, strangers = start("with reaper.reaping(): start_children()")
    assert len(alive(children)) == 9
    (folder / "printed").write_text("by the agent")

    if is_killed:
        owner.send_signal(signal.SIGKILL)
    owner.communicate("\n", timeout=120)  # the reaper holds its standard error to the end

    assert not alive(children)
    assert not folder.exists()
    assert len(alive(strangers)) == 9
    other.communicate("\n", timeout=120)


def test_on_a_joined_cluster_the_variable_is_enough_and_the_jobs_logs_go(tmp_path):
    ours, theirs = tmp_path / "worker-a-01-7.out", tmp_path / "worker-b-02-8.out"
    ours.touch()
    theirs.touch()
    with reaper(leftovers=f"{tmp_path}/**/worker-*-01-*") as folder:
        actor, _, children = start("reaper.mark_children(); start_children()", **marks(folder))
    actor.communicate(timeout=120)
    assert (actor.returncode, alive(children)) == (-signal.SIGKILL, [])
    assert list(tmp_path.iterdir()) == [theirs]


def test_the_caller_is_left_unmarked():
    before = resource.getrlimit(psutil.RLIMIT_LOCKS)
    with reaping():
        assert resource.getrlimit(psutil.RLIMIT_LOCKS) != before
    assert resource.getrlimit(psutil.RLIMIT_LOCKS) == before
