"""Hybrid and automatic placement, and partial rollouts, through the real command."""

import json
import re
import shutil
import subprocess

import psutil
import pytest

from agentic_rl.app.train import train_weights
from agentic_rl.cli.main import main
from agentic_rl.cluster.ray_cluster import PrivateRay
from agentic_rl.config.load import load_job
from agentic_rl.weights.pieces import open_tensors
from tests.support.jobs import AGENT, command, read_lines, run, write_job
from tests.support.without_ray import run_without_ray

pytestmark = pytest.mark.slow

# Half of the tasks take long, so that both engines have replies when the trainer begins.
UNEVEN = AGENT.replace(
    "first = await chat.complete(messages)",
    'first = await chat.complete(messages, max_new_tokens=[3, 60][int(task["answer"]) % 2])',
)
# One task in seven waits for a tool, and so holds up its step.
SLOW_TOOL = AGENT.replace(
    "    second =",
    '    import asyncio\n    await asyncio.sleep(1.5 * (task["answer"] == "3"))\n    second =',
)


def sampled(run_dir, step):
    episodes = read_lines(run_dir / f"episodes/step_{step:06d}.jsonl")
    return [(e["group"], e["reward"], [t["sampled_ids"] for t in e["turns"]]) for e in episodes]


@pytest.fixture(scope="module")
def hybrid(tiny, tmp_path_factory):
    job = write_job(
        tmp_path_factory.mktemp("hybrid"),
        tiny("qwen3"),
        UNEVEN,
        data={"eval": None, "shuffle": False},
        rollout={"tasks_per_step": 6, "group_size": 2},
        trainer={"offload": True},
        cluster={"placement": "hybrid"},
        run={"steps": 4, "save_every": 1, "keep_checkpoints": 4},
    )
    run(job)
    return job


def test_a_hybrid_step_has_the_colocated_steps_episodes_and_gradient(hybrid, tmp_path, monkeypatch):
    run_without_ray(monkeypatch)
    keys = ["cluster.placement=colocated", "trainer.offload=false", "run.steps=1"]
    assert main(["--config-path", str(hybrid), f"run.dir={tmp_path}", *keys]) == 0

    runs = hybrid.with_name("run"), tmp_path
    assert sampled(runs[0], 1) == sampled(runs[1], 1)
    # After one update, Adam's mean is a share of the gradient.
    ours, whole = (dict(open_tensors(r / "checkpoints/step_000001/policy/exp_avg")) for r in runs)
    for name, expected in whole.items():
        assert (ours[name] - expected).norm() <= 1e-5 * expected.norm(), name
    steps, [colocated] = (read_lines(each / "metrics.jsonl") for each in runs)
    assert steps[0]["policy/grad_norm"] == pytest.approx(colocated["policy/grad_norm"], rel=1e-5)
    assert all(step["logprob_gap/max"] < 1e-4 < step["speed/mfu"] * 1e9 for step in steps)


def test_a_hybrid_run_resumes_exactly_even_if_a_sampler_dies_within_a_step(hybrid, tmp_path):
    unbroken, resumed = hybrid.with_name("run"), tmp_path / "run"
    shutil.copytree(unbroken, resumed, ignore=shutil.ignore_patterns("export", "step_00000[2-4]"))
    words = command(hybrid, f"run.dir={resumed}")
    with psutil.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as driver:
        next(line for line in driver.stdout if line.startswith("step 2/"))
        children = driver.children(recursive=True)
        next(p for p in children if p.name().startswith("ray::Sampler")).kill()
        said = driver.stdout.read()

    assert driver.returncode == 0, said
    assert said.count("the samplers are replaced") == 1
    assert sampled(resumed, 4) == sampled(unbroken, 4)
    weights = [(each / "export/model.safetensors").read_bytes() for each in (unbroken, resumed)]
    assert weights[0] == weights[1]


def test_auto_times_the_first_steps_and_then_lets_episodes_sleep_through_updates(tiny, tmp_path):
    cluster = {"placement": "auto", "max_staleness": 2}
    job = write_job(tmp_path, tiny(), SLOW_TOOL, data={"eval": None}, cluster=cluster)

    said = run(job, "run.steps=10").stdout

    assert "From steps 2 to 4, cluster.placement: auto predicts" in said
    assert "s a step with cluster.placement=hybrid" in said
    choice = json.loads((tmp_path / "run/run.json").read_bytes())["placement"]
    assert choice["values"] == {"cluster.placement": "colocated"}  # a move would take too long
    steps = read_lines(tmp_path / "run/metrics.jsonl")
    assert [step["episodes/staleness"] for step in steps[:5]] == [0] * 5
    assert max(step["episodes/staleness"] for step in steps) == 2
    assert all(step["logprob_gap/max"] < 1e-4 for step in steps)
    turns = (e["turns"] for f in tmp_path.glob("run/episodes/*") for e in read_lines(f))
    assert any(first["version"] < second["version"] for first, second in turns)


@pytest.mark.own_process
def test_auto_moves_to_its_choice_and_a_resume_keeps_that(tiny, tmp_path, monkeypatch, capsys):
    def favouring_own_engines(workload, shape):
        return 1e4 if not shape.own_engines else shape.engines

    monkeypatch.setattr("agentic_rl.app.placements.step_seconds", favouring_own_engines)
    job = write_job(tmp_path, tiny(), data={"eval": None}, cluster={"placement": "auto"})
    assert main(["--config-path", str(job), "run.steps=5"]) == 0
    moved = "It moves to cluster.placement=disaggregated rollout.replicas=1"
    assert capsys.readouterr().out.count(moved) == 1
    # Only samplers with devices of their own are probed, with 8 replies of 4 tokens.
    steps = read_lines(tmp_path / "run/metrics.jsonl")
    assert [s["logprob_gap/tokens"] - s["tokens/trained"] for s in steps] == [0, 0, 0, 0, 32]

    layouts = []
    monkeypatch.setattr(PrivateRay, "running", lambda _, layout: layouts.append(layout) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train_weights(load_job(job, ["run.steps=20"]))
    assert moved in capsys.readouterr().out
    assert [(layout.devices, layout.own_engines) for layout in layouts] == [(2, [0])]


def test_plan_predicts_each_placement(tiny, tmp_path, cli):
    job = write_job(tmp_path, tiny(), cluster={"placement": "auto", "device": "npu"})
    said = cli("plan", "--config-path", job, "--devices-per-node", 4, "rollout.backend=embedded")
    placements = re.findall(r"s a step with cluster.placement=(\w+)", said)
    assert sorted(placements) == ["colocated", "disaggregated", "hybrid"]
