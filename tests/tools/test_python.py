import asyncio
import socket
import uuid

import psutil
import pytest

from agentic_rl.runtime.service_calls import ServiceCalls
from agentic_rl.tools import SandboxError, SandboxLimits, python_tool


@pytest.fixture
def run(needs_bubblewrap):
    return lambda code, **limits: asyncio.run(
        python_tool(SandboxLimits(**limits)).run({"code": code})
    )


def test_output_the_last_value_and_errors(run):
    assert run("import numpy\nprint('é')\nint(numpy.arange(4).sum())") == "é\n6"
    assert run("x = 1\nx / 0").endswith("line 2, in <module>\nZeroDivisionError: division by zero")
    assert run("open('a', 'w').write('b')") == "1"
    assert "FileNotFoundError" in run("open('a')")


def test_an_endless_loop(run):
    assert run("print('so far')\nwhile True: pass", time_s=0.5) == "so far\n\n[stopped after 0.5 s]"


def test_endless_output(run):
    assert run("while True: print('é')", output_chars=4) == "é\né\n\n[cut at 4 characters]"


def test_a_memory_hog(run):
    assert "MemoryError" in run("bytearray(2**30)", memory_mib=256)
    assert "not allowed" in run("import resource\nresource.setrlimit(resource.RLIMIT_AS, (-1, -1))")
    fills = "for n in range(9): open(f'{n}', 'wb').write(bytes(2**20))"
    assert "No space left" in run(fills, files_mib=4)


def test_runaway_children(run):
    mark = f"99.{uuid.uuid4().int}"
    code = f"""
import subprocess
for started in range(200):
    try:
        subprocess.Popen(["sleep", "{mark}"], start_new_session=True)
    except BlockingIOError:
        break
started"""
    assert 0 < int(run(code, processes=8)) < 8
    left = [p for p in psutil.process_iter(["cmdline"]) if mark in (p.info["cmdline"] or ())]
    assert not psutil.wait_procs(left, timeout=5)[1]


def test_the_hosts_files_and_variables(run, tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text("hidden")
    monkeypatch.setenv("SECRET", "hidden")
    assert "FileNotFoundError" in run(f"open({str(secret)!r}).read()")
    assert "FileNotFoundError" in run(f"open({__file__!r}).read()")
    assert "hidden" not in run("import os\nos.environ")


def test_the_hosts_loopback(run):
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket\nsocket.create_connection({server.getsockname()}, 2)\n'connected'"
        assert "ConnectionRefusedError" in run(code)
        unguarded = python_tool(unsafe_no_sandbox=True)
        assert asyncio.run(unguarded.run({"code": code})) == "'connected'"


def test_without_a_sandbox_it_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError, match=r"not installed.*unsafe_no_sandbox=True"):
        python_tool()


def test_a_run_is_off_the_episodes_clock_and_a_broken_sandbox_is_an_outage(
    needs_bubblewrap, monkeypatch
):
    tool, calls = python_tool(), ServiceCalls()
    with calls.as_current():
        asyncio.run(tool.run({"code": "1 / 0"}))
        assert (calls.excused_s > 0, calls.outage) == (True, None)
        monkeypatch.setenv("PATH", "")
        with pytest.raises(SandboxError):
            asyncio.run(tool.run({"code": "1"}))
    assert isinstance(calls.outage, SandboxError)
