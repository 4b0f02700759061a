import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from agentic_rl.cluster.ray_cluster import AgentCode
from tests.support.jobs import AGENT, REPOSITORY, command, read_lines, run, write_job

# An agent in two files. It notes its node and the trainer's, and leaves a process behind.
TRAVELLER = """
import os, pathlib, psutil, ray, subprocess
from neighbour import solve as play

async def solve(task, chat, run=""):
    if os.environ.get("SEARCH_API_KEY") != "made-up-4f9a7c21":
        raise LookupError("the key was not sent")
    name = f"{{run}}_ran_on_{{ray.util.get_node_ip_address()}}"
    if not (note := pathlib.Path({folder!r}, name)).exists():
        ranks = [p for p in psutil.process_iter(["name"]) if "::Trainer" in p.info["name"]]
        nodes = (word for p in ranks for word in p.parent().cmdline() if "ip_address=" in word)
        note.write_text(" ".join(sorted({{word.rpartition("=")[2] for word in nodes}})))
        subprocess.run("setsid -f env -i tail -f /dev/null", shell=True)
    return await play(task, chat)
"""


def test_what_is_shipped(tmp_path, monkeypatch):
    code = AgentCode.of(f"{tmp_path}/agent.py:solve")
    assert code == AgentCode(tmp_path)
    assert code.runtime_env(tmp_path / "runs/a").keys() == {"working_dir", "excludes"}
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    assert AgentCode.of("mine.agent:solve") == AgentCode(tmp_path)
    assert AgentCode.of("installed.agent:solve").runtime_env(tmp_path) == {}


@pytest.mark.slow
def test_a_private_ray_starts_though_ray_was_imported_without_authentication(tiny, tmp_path):
    """That is Ray 2.60's default, and Python 3.10 has no later Ray."""
    config = write_job(tmp_path, tiny(), AGENT, run={"steps": 1})

    run(config, RAY_AUTH_MODE="disabled")

    assert read_lines(tmp_path / "run/metrics.jsonl")[-1]["step"] == 1


@pytest.fixture
def on_two_nodes():
    probe = "unshare --map-root-user --net --pid --fork --mount-proc ip link add type veth"
    if not shutil.which("nsenter") or subprocess.run(probe, shell=True).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")

    def run_script(hidden, script, **variables):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        nodes = [REPOSITORY / "tests/support/two_nodes.sh", hidden, "bash", "-ec", script]
        result = subprocess.run(
            nodes, env=os.environ | {"PATH": path} | variables, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    return run_script


@pytest.mark.slow
def test_two_nodes_match_one(tiny, tmp_path, on_two_nodes):
    (code := tmp_path / "code").mkdir()
    (code / "neighbour.py").write_text(AGENT)
    agent = TRAVELLER.format(folder=str(tmp_path))
    # Ranks have more threads on two nodes, and Adam's usual epsilon would magnify that rounding.
    sections = {"rollout": {"workers": 2}, "trainer": {"adam_eps": 1e-3}, "run": {"steps": 3}}
    config = write_job(code, tiny(), agent, **sections)
    colocated = ["trainer.tensor_parallel=2", "rollout.replicas=2"]

    labels = "{trainer: {kind: second}, sampler: {kind: first}, agents: {kind: third}}"
    unshared = ["cluster.nodes={trainer: {kind: first}, agents: {kind: third}}"]

    def joining(name, *overrides):
        keys = ["cluster.address=192.0.2.1:6379", f"run.dir={tmp_path / name}", *overrides]
        keys += [f"agent.options.run={name}", "cluster.send_variables=SEARCH_API_KEY"]
        words = command(config, *keys)
        return f"SEARCH_API_KEY=made-up-4f9a7c21 {shlex.join(words)}"

    script = [
        joining("colocated", *colocated),
        joining("apart", "cluster.placement=disaggregated", f"cluster.nodes={labels}"),
        joining("too_large", "rollout.replicas=3") + " || true",
        joining("code/unshared", *unshared) + " || true",
        "! grep -qsx tail /proc/[0-9]*/comm",
    ]
    stderr = on_two_nodes(code, "\n".join(script), THIRD_NODE="1").stderr
    run(config, *colocated, f"run.dir={tmp_path / 'alone'}", SEARCH_API_KEY="made-up-4f9a7c21")

    assert "needs 3 CPU(s), and 2 are free" in stderr
    assert "run.dir: node 192.0.2.3 does not see" in stderr
    assert {note.name: note.read_text() for note in tmp_path.glob("?*_ran_on_*")} == {
        "colocated_ran_on_192.0.2.1": "192.0.2.1 192.0.2.2",
        "colocated_ran_on_192.0.2.2": "192.0.2.1 192.0.2.2",
        "apart_ran_on_192.0.2.3": "192.0.2.2",
    }
    alone = read_lines(tmp_path / "alone/metrics.jsonl")[1:]
    for name in ("colocated", "apart"):
        for step, expected in zip(
            read_lines(tmp_path / name / "metrics.jsonl")[1:], alone, strict=True
        ):
            assert step["reward/mean"] == expected["reward/mean"]
            assert step["policy/grad_norm"] == pytest.approx(expected["policy/grad_norm"], rel=1e-3)
    weights = [load_file(tmp_path / n / "export/model.safetensors") for n in ("colocated", "alone")]
    torch.testing.assert_close(*weights, atol=1e-6, rtol=0)


# Ray's own port in each actor is not ours to choose.
LISTENERS = """
import pathlib, psutil

async def solve(task, chat):
    if not (file := pathlib.Path("{folder}/listening")).exists():
        engines = [p for p in psutil.process_iter(["name"]) if p.info["name"].startswith("VLLM")]
        sockets = (c for p in engines for c in p.net_connections() if c.status == "LISTEN")
        file.write_text(" ".join(c.laddr.ip for c in sockets))
    return await behave(task, chat)
"""


@pytest.mark.slow
def test_one_sampler_spans_two_nodes(tiny, tmp_path, on_two_nodes, needs_vllm):
    (code := tmp_path / "code").mkdir()
    agent = AGENT.replace("solve", "behave") + LISTENERS.format(folder=tmp_path)
    rollout = {"tensor_parallel": 2, "expert_parallel": 2}
    config = write_job(code, tiny("qwen3-moe"), agent, rollout=rollout, data={"eval": None})
    words = command(config, "cluster.address=192.0.2.1:6379", f"run.dir={tmp_path / 'run'}")

    on_two_nodes(code, shlex.join(words))

    _, _ = steps = read_lines(tmp_path / "run/metrics.jsonl")
    assert all(step["logprob_gap/max"] < 1e-3 < step["policy/grad_norm"] for step in steps)
    assert set((tmp_path / "listening").read_text().split()) in ({"192.0.2.1"}, {"192.0.2.2"})
