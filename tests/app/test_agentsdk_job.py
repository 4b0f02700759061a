"""AgentSDK's quick start, step by step, on a tiny model."""

import shutil

import pytest
import torch
import yaml

from agentic_rl.cli.main import main
from agentic_rl.compat.mindspeed.checkpoint import McoreCheckpoint
from agentic_rl.config.permissions import make_strict
from agentic_rl.weights.hf_folder import WeightFiles
from tests.support.jobs import REPOSITORY, read_lines, run

MOCK = """
import random, torch
from agentic_rl import BaseEngineWrapper, Trajectory

class Mock(BaseEngineWrapper):
    def generate_agent_trajectories_async(self, tasks):
        assert all(task["question"] and task["ground_truth"] for task in tasks)
        rows = [map(torch.tensor, ([5, 6, 7], [8, 9 + task["id"]], [1, 1])) for task in tasks]
        return [Trajectory(*row, idx=41, trajectory_reward=random.random()) for row in rows]
"""


@pytest.mark.slow
def test_a_mock_plugin_trains_and_its_checkpoint_starts_the_next_run(tiny, tmp_path, monkeypatch):
    shutil.copytree(
        REPOSITORY / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("runs")
    )
    monkeypatch.chdir(job := tmp_path / "examples/agentsdk")
    shutil.copytree(
        tiny("qwen2"), job / "runs/model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    (job / "mock.py").write_text(MOCK)
    source = str(tiny("qwen2", seed=1))
    converting = [
        "--load-dir",
        source,
        "--save-dir",
        "runs/mcore",
        "--target-tensor-parallel-size",
        "2",
    ]
    assert main(["convert", *converting]) == 0
    assert main(["preprocess", "--config-path", "preprocess.yaml"]) == 0
    make_strict(job.rglob("*"))
    shared = [job / "params.yaml", "train_iters=2", "security.strict_paths=true"]

    only_rewards = ["trainer.lr=1e-3", "algorithm.kl_coef=0", "algorithm.entropy_coef=0"]
    printed = run(*shared, "agent_engine_wrapper_path=mock.py", *only_rewards).stdout

    assert "trainer.tensor_parallel from 4 to 1" in printed
    assert all(
        step["policy/grad_norm"] > 0.1 for step in read_lines(job / "runs/trained/metrics.jsonl")
    )
    trained = McoreCheckpoint(job / "runs/trained")
    assert trained.layout.tensor == 2
    torch.testing.assert_close(
        dict(trained), dict(WeightFiles(job / "runs/trained/export")), atol=0, rtol=0
    )
    moved = max((trained[n] - t).abs().max() for n, t in WeightFiles(tiny("qwen2", seed=1)).items())
    assert 1e-4 < moved < 1e-2

    run(
        *shared,
        "load_params_path=runs/trained",
        "save_params_path=runs/next",
        "rollout.max_new_tokens=4",
    )

    assert (
        yaml.safe_load((job / "runs/next/config.yaml").read_text())["agent"]["name"] == "calculator"
    )
    assert all(
        step["logprob_gap/max"] < 1e-4 for step in read_lines(job / "runs/next/metrics.jsonl")
    )
    torch.testing.assert_close(
        dict(WeightFiles(job / "runs/next/start_model")), dict(trained), atol=0, rtol=0
    )
