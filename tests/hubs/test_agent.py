"""Each shipped config, with its real library and a tiny model."""

import pytest

from agentic_rl.hubs import tasks
from tests.support.jobs import REPOSITORY, read_lines, run
from tests.support.without_ray import command_without_ray

pytestmark = pytest.mark.slow


def job(name, model, folder):
    return [
        REPOSITORY / f"configs/hubs/{name}.yaml",
        *(f"model.path={model}", f"run.dir={folder}", "cluster.device=cpu", "run.steps=2"),
        *("hub.train_tasks=8", "hub.eval_tasks=2", "rollout.backend=embedded"),
        *("rollout.tasks_per_step=2", "rollout.group_size=2", "rollout.max_new_tokens=4"),
    ]


def check_trained(folder):
    first, *steps = read_lines(folder / "metrics.jsonl")
    assert "eval/reward" in first
    assert [(row["step"], row["episodes/failed"]) for row in steps] == [(1, 0), (2, 0)]


@pytest.mark.parametrize("name", ["verifiers", "openenv", "reasoning_gym"])
def test_it_trains_and_reaches_no_other_host(name, needs_hub, tiny, tmp_path, monkeypatch, capsys):
    needs_hub(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("NETWORK_LOG", str(log := tmp_path / "network.log"))
    said = command_without_ray(monkeypatch, capsys)(
        "--config-path", *job(name, tiny(), tmp_path / "r")
    )
    check_trained(tmp_path / "r")
    assert "no effect" not in said
    assert "watching" in log.read_text()
    assert "outside" not in log.read_text()


def test_it_trains_in_rays_workers(needs_hub, tiny, tmp_path):
    needs_hub("textarena")
    run(*job("textarena", tiny(), tmp_path))
    check_trained(tmp_path)


def test_a_job_is_checked_resumed_and_evaluated(needs_hub, tiny, tmp_path, monkeypatch, capsys):
    needs_hub("textarena")
    command = command_without_ray(monkeypatch, capsys)
    whole, parts = (["--config-path", *job("textarena", tiny(), tmp_path / n)] for n in "ab")
    command("check", *whole)
    command(*whole)
    command(*parts, "run.steps=1")
    tasks._drawn.cache_clear()
    assert "does not have the tasks" in command(*parts, "hub.seed=1", status=1)
    command("--config-path", tmp_path / "b/config.yaml", "run.steps=2")

    def last_episodes(name):
        episodes = read_lines(sorted((tmp_path / name).glob("episodes/step_*2.jsonl"))[-1])
        return [(episode["task"], episode["reward"]) for episode in episodes]

    assert last_episodes("a") == last_episodes("b")
    assert "hub:eval" in command("eval", *whole)
