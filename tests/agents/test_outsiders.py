import asyncio
import sys

import psutil
import pytest

from agentic_rl.agents.loading import load_agent
from agentic_rl.testing import ScriptedModel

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
    episode = run(tmp_path, ASKS)
    assert (episode.reward, episode.messages[0]["content"]) == (0.5, "$(touch x); 'quoted'")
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
