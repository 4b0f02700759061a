"""Each attack has a bound of its own, so that a limit that fails cannot hurt the machine."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from agentic_rl.runtime.service_calls import ServiceCalls
from agentic_rl.testing import ScriptedModel
from agentic_rl.tools import BubblewrapWorkspace, SandboxError, SandboxLimits, ToolError
from tests.support.workspaces import opened

pytestmark = pytest.mark.usefixtures("needs_bubblewrap")
STORM = """
import os, time
started = 0
for _ in range(60):
    try:
        if not os.fork():
            os.setsid()
            time.sleep(300)
            os._exit(0)
        started += 1
    except BlockingIOError:
        pass
print(started)
"""
OWNER = """
import asyncio, sys
from contextlib import AsyncExitStack
from agentic_rl.tools import BubblewrapWorkspace

async def use(stack, number):
    workspace = await stack.enter_async_context(BubblewrapWorkspace())
    await workspace.run(f"echo {number} >>mine; setsid sleep 300 &")
    assert await workspace.read("mine") == b"%d\\n" % number
    return workspace

async def main():
    async with AsyncExitStack() as stack:
        first, *_ = await asyncio.gather(*(use(stack, number) for number in range(64)))
        busy = asyncio.create_task(first.run("sleep 300", time_s=300))
        print("open", flush=True)
        await asyncio.to_thread(sys.stdin.readline)
        busy.cancel()
    print("closed", flush=True)
    sys.stdin.readline()

asyncio.run(main())
"""


def workspace(**limits):
    return opened(BubblewrapWorkspace(SandboxLimits(**limits)))


def processes_in(shell):
    """Those under the supervisor."""
    [supervisor] = psutil.Process(shell.workspace._process.pid).children()
    return supervisor.children(recursive=True)


def living(processes):
    def lives(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(lives, processes))


def eventually(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_an_endless_loop():
    loop = "bash -c 'trap \"\" TERM INT HUP; while ((SECONDS < 100)); do :; done'"
    with workspace() as shell:
        shell(f"kept=1; setsid {loop} &")
        eventually(lambda: {p.status() for p in processes_in(shell)} == {psutil.STATUS_STOPPED})
        assert shell(loop, time_s=0.3) == "[stopped after 0.3 s]"
        assert (processes_in(shell), shell("echo $kept")) == ([], "1")


def test_a_fork_storm():
    with workspace(processes=8) as shell:
        shell.write("storm.py", STORM)
        started, note = shell("python storm.py").splitlines()
        assert 0 < int(started) < 8
        assert note == "[too many processes were left running, so all were ended]"
        assert (processes_in(shell), shell("echo a | cat | cat")) == ([], "a")


def test_a_full_disk():
    with workspace(files_mib=4) as shell:
        for folder in ("/dev/shm", "."):
            fill = f"for n in $(seq 9); do head -c 1M /dev/zero >{folder}/$n; done; kept=1"
            assert "No space left" in shell(fill)
        with pytest.raises(ToolError, match="No space left"):
            shell.write("more", "text")
        assert shell("rm ?; echo $kept >more; cat more") == "1"
        assert shell("touch /a /usr/a /etc/a /dev/a").count("Read-only file system") == 4


def test_a_memory_hog():
    with workspace(memory_mib=128) as shell:
        assert "MemoryError" in shell("python -c 'bytearray(2**28)'")
        assert "not permitted" in shell("ulimit -v unlimited")


def test_the_hosts_files_and_variables(tmp_path, monkeypatch):
    for name in ("secret", "shown"):
        (tmp_path / name).write_text(f"{name} text")
        (tmp_path / name).chmod(0o666)
    monkeypatch.setenv("ANY", "secret text")
    with opened(BubblewrapWorkspace(readable=[tmp_path / "shown"])) as shell:
        for path in (tmp_path / "secret", __file__):
            assert "No such file" in shell(f"cat {path}")
            shell(f"ln -sf {path} link")
            with pytest.raises(ToolError, match="No such file"):
                shell.read("link")
        assert shell(f"cat {tmp_path}/shown") == "shown text"
        assert "Read-only" in shell(f"echo >{tmp_path}/shown")
        assert shell("printenv ANY SOURCE") == "[ended with status 1]"
        assert shell("whoami") == "agent"
        assert shell("grep CapEff /proc/self/status").split() == ["CapEff:", "0" * 16]


def test_the_hosts_loopback():
    with socket.create_server(("127.0.0.1", 0)) as server, workspace() as shell:
        connect = f"echo >/dev/tcp/localhost/{server.getsockname()[1]}"
        assert "Connection refused" in shell(connect)
        subprocess.run(["bash", "-c", connect], check=True)


def test_the_model_cannot_end_its_sandbox():
    with workspace() as shell:
        assert shell("echo $PPID") == "1"  # so the signals below stay inside
        shell("kill -INT 1; kill -STOP 1; kill -9 1; kill -9 -1; kill -9 0")
        assert "Permission denied" in shell("cat /proc/1/mem")
        assert shell("rm -r $PWD; cd /; echo alive") == "alive"


@pytest.mark.parametrize("fault", ["did not start: bwrap", "not installed", "has died"])
def test_a_broken_sandbox_is_a_failure_even_if_it_is_caught(fault, tmp_path, monkeypatch):
    (tmp_path / "gone").touch()
    doomed = BubblewrapWorkspace(readable=[tmp_path / "gone"])
    if fault == "not installed":
        monkeypatch.setenv("PATH", "")
    elif fault != "has died":
        (tmp_path / "gone").unlink()

    async def agent(task, chat):
        await chat.complete([{"role": "user", "content": "Go."}])
        with suppress(SandboxError):
            async with doomed:
                asyncio.get_running_loop().call_later(0.05, doomed._process.kill)
                await doomed.run("sleep 99")
        return 1.0

    episode = asyncio.run(ScriptedModel("Yes.").run(agent, {}))
    assert (episode.reward, fault in episode.failure.detail) == (None, True)


def test_a_command_is_off_the_episodes_clock():
    with (calls := ServiceCalls()).as_current(), workspace() as shell:
        before = calls.excused_s
        shell("sleep 0.1; false")
        assert (calls.excused_s - before >= 0.1, calls.outage) == (True, None)


@pytest.mark.parametrize("delay_s", [0, 0.005, 0.03])
def test_one_that_is_cancelled_as_it_starts_leaves_nothing(delay_s):
    async def use():
        async with BubblewrapWorkspace() as workspace:
            await workspace.run("sleep 99")

    me = psutil.Process()
    before = set(me.children(recursive=True))

    async def cancel():
        work = asyncio.create_task(use())
        await asyncio.sleep(delay_s)
        work.cancel()
        await asyncio.wait([work])
        return set(me.children(recursive=True))

    assert asyncio.run(cancel()) <= before


@pytest.mark.slow
@pytest.mark.parametrize("is_killed", [False, True], ids=["closed", "killed"])
def test_64_at_once_leave_nothing(is_killed, tmp_path):
    def mounts():
        lines = Path("/proc/self/mountinfo").read_text().splitlines()
        return [line for line in lines if " - tmpfs " in line and "/tmp" in line.split()[4]]

    before = mounts()
    with subprocess.Popen(
        [sys.executable, "-c", OWNER],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path), "HOME": str(tmp_path)},
        bufsize=0,
    ) as owner:
        try:
            assert owner.stdout.readline() == b"open\n"
            started = psutil.Process(owner.pid).children(recursive=True)
            assert len(started) >= 64 * 3
            if is_killed:
                owner.kill()
                eventually(lambda: not living(started))
            else:
                owner.stdin.write(b"\n")
                assert owner.stdout.readline() == b"closed\n"
                assert living(started) == []
                assert psutil.Process(owner.pid).num_fds() < 16
        finally:
            owner.kill()
    assert (mounts(), list(tmp_path.iterdir())) == (before, [])


def test_a_missing_program_is_an_outage_and_no_missing_file(monkeypatch):
    monkeypatch.setattr("agentic_rl.tools.workspaces.base._READ", "exec nonesuch")

    async def read():
        async with BubblewrapWorkspace() as workspace:
            await workspace.read("answer.txt")

    with (calls := ServiceCalls()).as_current(), pytest.raises(SandboxError, match="nonesuch"):
        asyncio.run(read())
    assert calls.outage
