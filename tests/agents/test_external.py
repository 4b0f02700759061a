import asyncio
import socket
import sys
from urllib.parse import urlsplit

import psutil
import pytest

from agentic_rl import UserError, run_command
from agentic_rl.agent_runners import load_agent
from agentic_rl.testing import ScriptedModel
from agentic_rl.tools import BubblewrapWorkspace
from tests.gateway.test_episodes import episode, episodes
from tests.support.scripted import scripted_policy

ASKS = """
import json, os, sys, urllib.request
body = {"messages": [{"role": "user", "content": json.load(sys.stdin)["question"]}]}
headers = {"X-Api-Key": os.environ["ANTHROPIC_API_KEY"]}
url = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages"
reply = json.load(urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)))
print("thinking", reply["content"][0]["text"], sep="\\n")
"""  # noqa: E501


def run(folder, source, reply="0.5", timeout_s=60):
    (file := folder / "agent").write_text(f"#!{sys.executable}\n{source}")
    file.chmod(0o700)
    model = ScriptedModel(reply)
    task = {"question": "$(touch x); 'quoted'"}
    return asyncio.run(model.run(load_agent(str(file)), task, timeout_s=timeout_s))


def test_a_program_is_an_agent(tmp_path):
    done = run(tmp_path, ASKS)
    assert (done.reward, done.messages[0]["content"]) == (0.5, "$(touch x); 'quoted'")
    assert run(tmp_path, ASKS, '{"a": 1, "b": 2}').reward_parts == {"a": 1, "b": 2}


@pytest.mark.parametrize(
    ("source", "message"),
    [(ASKS, "must print its reward"), ("raise SystemExit('no luck')", "status 1:\nno luck")],
)
def test_its_failure_is_no_reward(tmp_path, source, message):
    assert message in run(tmp_path, source, "prose").failure.detail


def test_what_it_leaves_running_is_ended(tmp_path):
    source = "import subprocess\nexit(str(subprocess.Popen(['sleep', '99']).pid))"
    pid = int(run(tmp_path, source).failure.detail.split()[-1])
    left = [process for process in psutil.process_iter() if process.pid == pid]
    assert all(p.status() == psutil.STATUS_ZOMBIE for p in psutil.wait_procs(left, timeout=2)[1])


def test_a_program_gets_settings_and_only_the_secrets_that_are_passed(monkeypatch):
    secrets = {
        "OPENAI_API_KEY": "sk-made-up-for-openai",
        "HF_TOKEN": "made-up-7Gq2x9",
        "DB_PASSWORD": "hunter2",
        "DATABASE_URL": "postgres://me:made-up-password@db/main",
    }
    needed = {"JAVA_HOME": "/opt/java", "MAX_THINKING_TOKENS": "1024", "JUDGE_KEY": "for-the-judge"}
    for name, value in (secrets | needed).items():
        monkeypatch.setenv(name, value)
    printed = []

    async def agent(task, chat):
        printed.append(await run_command(chat, ["env"], env={"SEARCH_KEY": "for-the-search"}))
        await chat.complete([{"role": "user", "content": "hi"}])
        return 0

    episode(agent, scripted_policy(), pass_env=("JUDGE_KEY",))
    assert [value for value in secrets.values() if value in printed[0]] == []
    expected = needed | {"SEARCH_KEY": "for-the-search", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    assert {f"{name}={value}" for name, value in expected.items()} <= {*printed[0].splitlines()}
    with pytest.raises(UserError, match=r"gateway\.pass_env: the variable JUGDE_KEY is not set"):
        episode(agent, scripted_policy(), pass_env=("JUGDE_KEY",))


PROBES = """
import json, os, socket, sys, urllib.error, urllib.request
body = json.dumps({"messages": [{"role": "user", "content": "hi"}]}).encode()
other_key, *ports = sys.stdin.read().split()
for key in os.environ["OPENAI_API_KEY"], other_key:
    url, headers = os.environ["OPENAI_BASE_URL"], {"Authorization": f"Bearer {key}"}
    try:
        print(urllib.request.urlopen(urllib.request.Request(f"{url}/chat/completions", body, headers)).status)
    except urllib.error.HTTPError as error:
        print(error.code)
for port in ports:
    if f":{port}/" not in url:  # its own gateway may have the same number
        assert socket.socket().connect_ex(("127.0.0.1", int(port)))
print(os.getenv("PLAIN"), os.getenv("PASSED"))
open("made", "w").write(os.environ["GIVEN"])
"""  # noqa: E501


def test_in_a_workspace_it_reaches_only_the_gateway_with_its_own_key(needs_bubblewrap, monkeypatch):
    monkeypatch.setenv("PLAIN", "plain")
    monkeypatch.setenv("PASSED", "passed")
    keys, ended, both = [], [], (asyncio.Event(), asyncio.Event())

    async def meet(list, value, event):
        list.append(value)
        if len(list) == 2:
            event.set()
        await event.wait()

    async def agent(task, chat):
        await meet(keys, chat.api_key, both[0])
        [other] = set(keys) - {chat.api_key}
        stdin = f"{other} {server.getsockname()[1]} {urlsplit(chat.base_url).port}"
        try:
            async with BubblewrapWorkspace() as workspace:
                await workspace.run("mkdir -m 700 private")
                options = {"stdin": stdin, "cwd": "private", "env": {"GIVEN": "given"}}
                command = ["python", "-c", PROBES]
                output = await run_command(chat, command, workspace=workspace, **options)
                assert output.split() == ["200", "401", "None", "passed"]
                assert await workspace.read("private/made") == b"given"
        finally:
            await meet(ended, None, both[1])  # so the other key is still good
        return 1

    with socket.create_server(("127.0.0.1", 0)) as server:
        done = episodes(agent, scripted_policy(), count=2, pass_env=("PASSED",))
    assert [(each.failure, len(each.turns)) for each in done] == [(None, 1)] * 2


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        (["sh", "-c", "echo no luck >&2; exit 3"], {}, "status 3:\nno luck"),
        (["nonesuch"], {"check": False}, "nonesuch did not start in the workspace"),
        (["true"], {"cwd": "nowhere"}, "could not enter the folder /tmp/workspace/nowhere"),
        (["sleep", "99"], {}, "agent.timeout_s"),
    ],
)
def test_its_failure_in_a_workspace_is_no_reward(needs_bubblewrap, command, options, message):
    async def agent(task, chat):
        await chat.complete([{"role": "user", "content": "hi"}])
        async with BubblewrapWorkspace() as workspace:
            await run_command(chat, command, workspace=workspace, **options)
        return 1

    timeout_s = 0.3 if "timeout" in message else 60
    done = asyncio.run(ScriptedModel("Yes.").run(agent, {}, timeout_s=timeout_s))
    assert message in done.failure.detail


def test_in_a_workspace_it_plays_only_its_own_role(needs_bubblewrap):
    async def agent(task, chat):
        async with BubblewrapWorkspace() as workspace:
            solver, command = chat.as_role("solver"), ["python", "-c", PROBES]
            options = {"stdin": chat.api_key, "env": {"GIVEN": ""}, "workspace": workspace}
            assert (await run_command(solver, command, **options)).split()[:2] == ["200", "401"]
        return 1

    [done] = episodes(agent, scripted_policy(), count=1)
    assert (done.failure, [turn.role for turn in done.turns]) == (None, ["solver"])
