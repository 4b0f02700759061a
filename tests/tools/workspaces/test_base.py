"""What holds for both kinds of workspace. The container is this machine, so nothing here harms."""

import asyncio
import os
from pathlib import Path

import pytest

from agentic_rl import use_tools
from agentic_rl.testing import ScriptedModel
from agentic_rl.tools import BubblewrapWorkspace, ContainerWorkspace, SandboxLimits, ToolError
from tests.support.workspaces import opened, rex_server


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    pytest.importorskip("swerex")
    with rex_server(tmp_path_factory.mktemp("server")) as (make, _):
        yield make


@pytest.fixture(params=["bubblewrap", pytest.param("container", marks=pytest.mark.slow)])
def make(request, tmp_path):
    limits = SandboxLimits(output_chars=200, processes=32)
    if request.param == "bubblewrap":
        request.getfixturevalue("needs_bubblewrap")
        return lambda: BubblewrapWorkspace(limits)
    deployment = request.getfixturevalue("deployment")
    return lambda: ContainerWorkspace(deployment(), limits, directory=str(tmp_path / "a b"))


@pytest.fixture
def shell(make):
    with opened(make()) as shell:
        yield shell


def test_the_shell_keeps_its_state_however_a_command_ends(shell):
    first = """mkdir sub; cd sub; export A='é
"x"'; b=(1 2); f() { echo f$1; }; alias g='echo g'; unset HOME; set -e; false; echo never"""
    assert shell(first) == "[ended with status 1]"
    assert shell("c=3; exit 7") == "[ended with status 7]"
    assert shell("trap 'echo bye' EXIT; d=4") == "bye"
    assert "unexpected EOF" in shell("echo 'open")
    assert shell("cd /; sleep 99", time_s=0.2) == "[stopped after 0.2 s]"
    last = "false; echo ${PWD##*/} ${b[1]} $c $d ${HOME-none}; printenv A; f 1; g; cat"
    assert shell(last) == 'sub 2 3 4 none\né\n"x"\nf1\ng'
    assert shell("echo a >/dev/stderr; nonesuch").startswith("a\nbash: line 1: nonesuch: command")


def test_long_output_keeps_both_ends(shell):
    start, _, end = shell("seq 200000").partition(
        "\n[the middle is cut, to leave 200 characters]\n"
    )
    whole = "".join(f"{n}\n" for n in range(1, 200001))
    assert (start, end) == (whole[:100], whole[-100:-1])


def test_a_background_process_lasts_and_may_print(shell):
    assert shell("mkfifo in out; { cat in && echo alive >out; } &") == "[it printed nothing]"
    assert shell("echo hello >in; cat out") == "alive"


def test_a_cancelled_command_is_ended_and_the_next_gets_its_own_answer(shell):
    async def cancel():
        running = asyncio.create_task(shell.workspace.run("flock lock sleep 150", time_s=150))
        await asyncio.wait([running], timeout=0.3)
        running.cancel()

    shell.wait(cancel())
    assert shell("flock lock echo free") == "free"


def test_files(shell, tmp_path):
    data = os.urandom(300_000)
    shell.write("-a/$(b) c", data)
    assert shell.read("-a/$(b) c") == data
    (tmp_path / "from").mkdir()
    (tmp_path / "from/run").write_text("echo ran")
    (tmp_path / "from/run").chmod(0o700)
    shell.upload(tmp_path / "from", to="in")
    shell.upload({"in/d/é.txt": "é"})
    assert shell("cd in; ln -s /etc/passwd link; ln run same; mkfifo pipe; ./run") == "ran"
    assert shell.download("in") == {
        "run": b"echo ran",
        "same": b"echo ran",
        "d/é.txt": "é".encode(),
    }
    shell("truncate -s 17M large")
    mistakes = {"No such file": "none", "not a regular": "in/pipe", "16 MiB": "in/large"}
    for message, path in (mistakes | {"cannot be a file's name": "a\0"}).items():
        with pytest.raises(ToolError, match=message):
            shell.read(path)
    with pytest.raises(ToolError, match="16 MiB"):
        shell.download()
    with pytest.raises(ToolError, match="not a regular"):
        shell.write("in/pipe", "")


def test_its_tools_in_the_loop(make):
    async def agent(task, chat):
        async with make() as workspace:
            await use_tools(
                chat, [{"role": "user", "content": "Go."}], workspace.tools, max_turns=9
            )
        return 0

    calls = {
        '<write_file>{"path": "a", "content": "one aaa"}</write_file>': "Wrote a.",
        '<edit_file>{"path": "a", "old": "aa", "new": ""}</edit_file>': "Error: the old text is in",
        '<edit_file>{"path": "a", "old": "x", "new": ""}</edit_file>': "Error: the old text is not",
        '<edit_file>{"path": "a", "old": "one", "new": "two"}</edit_file>': "Edited a.",
        "<bash>seq 1000 1099 >b; cat a</bash>": "two aaa",
        '<read_file>{"path": "b"}</read_file>': "1039\n[that was up to line 40 of 100]",
        '<read_file>{"path": "b", "first_line": 100}</read_file>': "1099",
        '<read_file>{"path": "b", "first_line": 101}</read_file>': "must be from 1 to 100",
    }
    episode = asyncio.run(ScriptedModel([*calls, "Done."]).run(agent, {}))
    results = [message["content"] for message in episode.messages if message["role"] == "tool"]
    assert [
        (r, part) for r, part in zip(results, calls.values(), strict=True) if part not in r
    ] == []


def test_misuse_is_named(needs_bubblewrap):
    with opened(BubblewrapWorkspace()) as shell:
        with pytest.raises(ValueError, match=r"inside its folder, not '\.\./a'"):
            shell.upload({"../a": ""})
        with pytest.raises(TypeError, match="must be a string"):
            shell.run(["ls"])
    with pytest.raises(RuntimeError, match="only inside its `async with`"):
        asyncio.run(shell.workspace.run("ls"))
    with pytest.raises(RuntimeError, match="only once"):
        asyncio.run(shell.workspace.__aenter__())
    with pytest.raises(ValueError, match="files_mib must be a positive integer, not 0"):
        SandboxLimits(files_mib=0)
    with pytest.raises(FileNotFoundError, match="/nonesuch, which does not exist"):
        BubblewrapWorkspace(readable=["/nonesuch"])
    with pytest.raises(ValueError, match="would hide"):
        BubblewrapWorkspace(readable=[Path("/tmp")])
