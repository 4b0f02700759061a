"""What the first release wrote resumes, evaluates and reports, in a project that has moved."""

import json

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from agentic_rl.app import saved_config
from agentic_rl.app.jobs import open_job
from agentic_rl.cli.main import main
from agentic_rl.report.html import describe_runs
from agentic_rl.runtime.run_record import read_record
from tests.support.jobs import read_lines
from tests.support.pupil import pupil
from tests.support.released import released_project
from tests.support.services import service
from tests.support.without_ray import run_without_ray


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(released_project(tmp_path))
    return tmp_path


@pytest.fixture
def command(project, monkeypatch, capsys):
    run_without_ray(monkeypatch)

    def command(*words, status=0):
        found = main(list(words))
        said = "".join(capsys.readouterr())
        assert found == status, said
        lines = (line for line in said.splitlines() if "cut off" not in line)  # by a random model
        assert status or [line for line in lines if "warning" in line] == []
        return said

    return command


def assert_reported(command, run_dir, steps):
    command("report", str(run_dir))
    [run] = describe_runs([run_dir], ())
    assert (run["steps"], run["problems"]) == (steps, [])


def assert_released_weights(project, name):
    found = load_file(project / f"runs/{name}/export/model.safetensors")
    assert_close(found, load_file(project / f"expected/{name}.safetensors"), rtol=0, atol=1e-5)


def test_every_changed_default_is_listed(project):
    """Each key in these files that its job does not set shows the first release's default."""
    plain, library = (saved_config.saved_values(project / d) for d in ("runs/ppo", "library/run"))
    served = saved_config.saved_values(project / "runs/serve")
    listed = saved_config.defaults_of_run(project / "runs/ppo")
    always_given = {"run.keep_checkpoints", "run.steps", "algorithm.name", "rollout.backend"}
    missing = {
        key: value
        for key, value in plain.items()
        if key in listed.keys() - always_given
        and listed[key] not in (value, library[key], served[key])
    }
    assert missing == {}


def test_only_a_new_run_corrects_bfloat16(project):
    def mode(*overrides):
        job = open_job(project / "grpo.yaml", ["model.dtype=bfloat16", *overrides])
        return job.config.correction_mode

    assert (mode(), mode("run.dir=runs/new")) == ("none", "truncate")
    assert mode("correction.bfloat16=true") == "truncate"


@pytest.mark.slow
@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("name", ["grpo", "lora", "ppo"])
def test_a_run_ends_with_the_weights_of_the_releases_unbroken_one(project, command, name, is_saved):
    run_dir = project / "runs" / name
    job = ("--config-path", str(run_dir / "config.yaml") if is_saved else f"{name}.yaml")
    assert_reported(command, run_dir, 2)
    command("eval", *job, f"model.path={run_dir / 'export'}")
    [record] = read_lines(next(run_dir.glob("evaluations/*.jsonl")))
    last = read_lines(run_dir / "metrics.jsonl")[-1]
    assert record["avg_reward"] == pytest.approx(last["eval/reward"])
    if name != "lora":
        command("eval", *job, "--checkpoint", str(run_dir))
    command(*job, "run.steps=3")
    assert " before, " in command(*job, "run.steps=4")
    assert_released_weights(project, name)
    assert_reported(command, run_dir, 4)
    assert saved_config.saved_values(run_dir)["rollout.max_new_tokens"] == 256
    assert saved_config.saved_values(run_dir)["rollout.workers"] == 1
    assert saved_config.saved_values(run_dir)["correction.bfloat16"] is False


@pytest.mark.slow
def test_a_finished_run_keeps_its_config_and_its_model(project, command):
    files = [project / "runs/grpo" / name for name in ("config.yaml", "export/model.safetensors")]
    before = [file.read_bytes() for file in files]
    command("--config-path", "grpo.yaml")
    assert [file.read_bytes() for file in files] == before
    assert read_record(project / "runs/grpo").exported_step == 2
    assert "already at step 2" in command("--config-path", "grpo.yaml", "run.steps=1", status=1)


@pytest.mark.slow
def test_without_fingerprints_paths_and_the_count_of_tasks_decide(project, command):
    job, tasks = ("--config-path", "grpo.yaml", "run.steps=3"), project / "train.jsonl"
    assert "model.path is" in command(*job, "model.path=runs/ppo/export", status=1)
    lines = tasks.read_text().splitlines(keepends=True)
    tasks.write_text("".join(lines[:-1]))
    assert "does not have the tasks" in command(*job, status=1)
    tasks.write_text("".join([*lines, '{"question": "5?"}\n']))
    assert main(list(job)) == 0
    files = sorted(project.glob("runs/grpo/episodes/*"))
    met = [episode["task"]["question"] for file in files for episode in read_lines(file)[::2]]
    assert sorted(met) == [f"{n}?" for n in range(6)]


@pytest.mark.slow
def test_a_served_run_trains_on_the_feedback_that_was_waiting(project, command, monkeypatch):
    monkeypatch.setenv("AGENTIC_RL_API_KEY", "key")
    command("serve", "--config-path", "serve.yaml", "run.steps=2")
    assert_released_weights(project, "serve")
    assert_reported(command, project / "runs/serve", 2)
    command("eval", "--config-path", "grpo.yaml", "--checkpoint", "runs/serve")


@pytest.mark.slow
@pytest.mark.parametrize("file", ["library/params.yaml", "library/run/config.yaml"])
def test_a_library_ends_as_the_releases_unbroken_one(project, command, monkeypatch, file):
    with service(pupil) as (url, _):
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
        assert "+1.000" in command("eval", "--config-path", file, "--compare")
        said = command("--config-path", file, "run.steps=6")
    assert "Held-out reward: 0.000 before, 1.000 after" in said
    found, expected = ("library/run/export/experiences.json", "expected/library.json")
    assert json.loads((project / found).read_text()) == json.loads((project / expected).read_text())
    assert_reported(command, project / "library/run", 6)
