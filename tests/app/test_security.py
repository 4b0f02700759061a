"""A run inside a network namespace of its own, where the kernel's tables show all that it does."""

import json
import os
import subprocess

import pytest

from tests.support.jobs import AGENT, command, read_lines, write_job
from tests.support.tiny import LLAMA3_ROPE, save_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("needs_vllm")]

NAMESPACE = ["unshare", "--net", "--map-root-user", "bash", "-ec"]
SECRET = "hf_a-secret-of-the-users"
# The agent looks around once, while every process is up.
LOOKOUT = """
import functools, json, os, pathlib, subprocess, sys, psutil, ray

ASK = "import ray, sys; ray._raylet.GcsClient(address=sys.argv[1]).get_all_job_info(timeout=20)"

@functools.cache
def look_around():
    asking = [sys.executable, "-c", ASK, ray.get_runtime_context().gcs_address]
    guess = os.environ | {"RAY_AUTH_TOKEN": "0" * 64, "RAY_py_gcs_connect_timeout_s": "1"}
    pathlib.Path(__file__).with_name("seen.json").write_text(json.dumps({
        "listening": [c.laddr.ip for c in psutil.net_connections("inet") if not c.raddr],
        "token": os.environ["RAY_AUTH_TOKEN"],
        "owner": subprocess.run(asking).returncode,
        "stranger": subprocess.run(asking, env=guess, capture_output=True, text=True).stderr,
    }))

async def solve(task, chat):
    look_around()
    return await behave(task, chat)
"""


def packets_without_a_route(snmp):
    """Every attempt to reach another host, whatever language made it."""
    names, values = (line.split() for line in snmp.splitlines() if line.startswith("Ip:"))
    ipv6 = [int(line.split()[1]) for line in snmp.splitlines() if "Ip6OutNoRoutes" in line]
    return int(values[names.index("OutNoRoutes")]) + sum(ipv6)


def test_a_run_listens_on_loopback_asks_for_its_token_and_calls_nobody(tmp_path):
    if subprocess.run([*NAMESPACE, "ip link set lo up"]).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    job = write_job(
        tmp_path,
        save_model(tmp_path / "model", "qwen3-moe", rope_parameters=LLAMA3_ROPE),
        AGENT.replace("solve", "behave") + LOOKOUT,
        rollout={"backend": "vllm", "expert_parallel": 2, "sleep_level": 1},
        trainer={"tensor_parallel": 2},
        data={"eval": None},
        run={"steps": 4},
    )
    script = f'ip link set lo up; "$@"; cat /proc/net/snmp* >{tmp_path}/snmp'
    environment = os.environ | {"HF_TOKEN": SECRET}

    result = subprocess.run(
        [*NAMESPACE, script, "-", *command(job)], env=environment, capture_output=True, text=True
    )

    assert (result.returncode, result.stderr) == (0, "")
    for step in read_lines(tmp_path / "run/metrics.jsonl"):
        assert step["logprob_gap/max"] < 1e-3 < step["policy/grad_norm"]
    assert packets_without_a_route((tmp_path / "snmp").read_text()) == 0
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert {ip.removeprefix("::ffff:") for ip in seen["listening"]} <= {"127.0.0.1", "::1"}
    assert seen["owner"] == 0
    assert "Authentication" in seen["stranger"]
    files = (file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file())
    for content in (result.stdout.encode(), *files):
        assert SECRET.encode() not in content
        assert seen["token"].encode() not in content
