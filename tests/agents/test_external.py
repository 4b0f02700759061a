import asyncio
import sys

import psutil
import pytest

from agentic_rl import UserError, run_command
from agentic_rl.agent_runners import load_agent
from agentic_rl.testing import ScriptedModel
from tests.gateway.test_episodes import episode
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
