"""Any checkpoint as a model, the best model, and branches, through the real command."""

import json
import shutil

import pytest
import torch

from agentic_rl.weights.hf_folder import WeightFiles
from tests.support.jobs import AGENT, read_lines, write_rows, write_small_job
from tests.support.released import released_project
from tests.support.tiny import CHATML

pytestmark = pytest.mark.slow

EVERY_STEP = {"save_every": 1, "keep_checkpoints": 9, "eval_every": 1}
# The held-out reward peaks at step 2.
PEAKING = AGENT.replace(
    "    return sum",
    "    chat.log(cost=abs(chat.step - 1))\n"
    "    if chat.evaluating:\n"
    "        return [0.1, 0.5, 0.875, 0.625, 0.875, 0.2, 1.0][chat.step]\n"
    "    return sum",
)


def assert_same_weights(one, other):
    first, second = WeightFiles(one), WeightFiles(other)
    assert sorted(first) == sorted(second)
    for name in first:
        torch.testing.assert_close(first[name], second[name], rtol=0, atol=0, msg=name)


def other_files(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {
        file.relative_to(folder): file.name == "adapter_config.json" or file.read_bytes()
        for file in files
        if not file.name.startswith("model")
    }


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3-moe", "model.dtype=bfloat16"),
        ("qwen3-moe", "trainer.backend=hf"),
        ("vision", "trainer.backend=hf model.dtype=bfloat16"),
        ("llama", "trainer.backend=hf trainer.lora_rank=2 model.dtype=bfloat16"),
        ("vision", "trainer.backend=hf trainer.lora_rank=2"),
        ("deepseek-v3", "trainer.lora_rank=2 model.dtype=bfloat16"),
    ],
)
def test_exporting_a_step_equals_a_run_that_stopped_there(cli, tiny, tmp_path, family, keys):
    (tmp_path / "template.jinja").write_text("{{ greeting }}" + CHATML)
    model = {"chat_template": "template.jinja", "chat_template_kwargs": {"greeting": "hello"}}
    job = write_small_job(
        tmp_path,
        tiny(family),
        run=EVERY_STEP,
        data={"eval": None},
        model=model,
        rollout={"group_size": 4},
    )
    cli("--config-path", job, *keys.split(), "run.steps=1")
    stopped = shutil.copytree(tmp_path / "run/export", tmp_path / "stopped")
    cli("--config-path", job, *keys.split(), "run.steps=2")

    assert "step 1" in cli("export", tmp_path / "run", "--step", "1", "--output", tmp_path / "out")
    assert_same_weights(tmp_path / "out", stopped)
    assert other_files(tmp_path / "out") == other_files(stopped)
    with pytest.raises(AssertionError):
        assert_same_weights(tmp_path / "out", tmp_path / "run/export")


@pytest.mark.parametrize("name", ["grpo", "lora"])
def test_the_first_releases_checkpoints_export(cli, tmp_path, name):
    run = released_project(tmp_path) / "runs" / name
    cli("export", run, "--output", tmp_path / "out")
    assert_same_weights(tmp_path / "out", run / "export")


def test_eval_convert_and_model_path_take_a_checkpoint(cli, model_copy, tmp_path):
    job = write_small_job(tmp_path, model_copy, PEAKING, run=EVERY_STEP)
    cli("--config-path", job)
    first, run = tmp_path / "run/checkpoints/step_000001", tmp_path / "run"
    cli("export", first, "--output", tmp_path / "out")

    for words in (["--checkpoint", first], [f"model.path={first}"]):
        said = cli("eval", "--config-path", job, *words)
        assert f"step 1, from {first}" in said
        assert "reward    0.500" in said  # the agent was told the step
    assert "step 2" in cli("convert", "--load-dir", run, "--save-dir", tmp_path / "mg")
    cli(
        "convert",
        "--load-dir",
        tmp_path / "mg",
        "--save-dir",
        tmp_path / "hf",
        "--save-model-type",
        "hf",
    )
    assert_same_weights(tmp_path / "hf", run / "export")

    second = ["--config-path", job, f"model.path={first}", f"run.dir={tmp_path / 'second'}"]
    assert f"step 1, from {first}" in cli(*second, "run.steps=1")
    assert_same_weights(tmp_path / "second/start_model", tmp_path / "out")
    assert "started from another model" in cli(*second, f"model.path={run}", status=1)
    run.rename(tmp_path / "gone")
    assert "Resuming after step 1" in cli(*second)
    (tmp_path / "gone").rename(run)
    shutil.rmtree(first)

    assert "has kept are 2" in cli(
        "export", run, "--step", "1", "--output", tmp_path / "no", status=1
    )
    assert "not an empty folder" in cli("export", run, "--output", tmp_path / "out", status=1)
    shutil.copy(tmp_path / "out/model.safetensors", model_copy)
    assert "no longer has the weights" in cli("export", run, "--output", tmp_path / "no", status=1)
    assert not (tmp_path / "no").exists()


def test_the_best_model_is_kept_and_patience_ends_the_run(cli, tiny, tmp_path):
    job = write_small_job(tmp_path, tiny(), PEAKING, run=EVERY_STEP | {"steps": 6, "patience": 3})
    run = tmp_path / "run"
    cli("--config-path", job, "run.steps=3")
    said = cli("--config-path", job)
    assert "Stopped at step 5" in said
    assert f"step 2 had eval/reward 0.875, and is in {run / 'best'}" in said
    assert not (run / "best/exp_avg").exists()
    for step, folder in (("best", "best"), ("2", "best"), ("5", "export")):
        cli("export", run, "--step", step, "--output", tmp_path / step)
        assert_same_weights(tmp_path / step, run / folder)
    assert other_files(tmp_path / "best") == other_files(tmp_path / "2")

    assert "has stopped early" in cli("--config-path", job)
    assert "best model" not in cli("--config-path", job, "run.patience=4")
    assert json.loads((run / "best/best.json").read_text())["step"] == 6


def test_another_metric_chooses_the_best(cli, tiny, tmp_path):
    job = write_small_job(tmp_path, tiny(), PEAKING, run=EVERY_STEP)
    said = cli("--config-path", job, "run.keep_best=eval/agent/cots", status=1)
    assert "has no eval/agent/cots" in said
    assert not (tmp_path / "run/episodes").exists()
    assert "step 1 had eval/agent/cost" in cli(
        "--config-path", job, "run.keep_best=-eval/agent/cost"
    )


def test_a_best_that_was_scored_in_another_way_is_replaced(cli, tiny, tmp_path):
    job = write_small_job(tmp_path, tiny(), PEAKING, run=EVERY_STEP)
    cli("--config-path", job)
    for lost in ("checkpoints/step_000002", "export"):  # as if it was killed just after `best/`
        shutil.rmtree(tmp_path / "run" / lost)
    for record in (tmp_path / "run").glob("*run.json*"):
        record.write_text(json.dumps(json.loads(record.read_text()) | {"exported_step": None}))
    (tmp_path / "agent.py").write_text(PEAKING.replace("0.875", "0.25"))
    cli("--config-path", job)
    assert json.loads((tmp_path / "run/best/best.json").read_text())["value"] == 0.25


def test_a_run_that_starts_again_keeps_the_only_model_that_it_had(cli, tiny, tmp_path):
    crashing = PEAKING.replace("    chat.log", "    assert chat.step < 3\n    chat.log")
    job = write_small_job(tmp_path, tiny(), crashing, run={"eval_every": 1, "save_every": 0})
    cli("--config-path", job, "run.steps=3", status=1)
    shutil.rmtree(tmp_path / "run/checkpoints")  # as if it had been killed
    assert "of step 2, is now" in cli("--config-path", job, "run.steps=1")
    assert (tmp_path / "run/best_of_attempt_1/model.safetensors").exists()


def test_a_users_own_best_folder_is_not_replaced(cli, tiny, tmp_path):
    write_rows(tmp_path / "run/best/notes.jsonl", [{}])
    assert "is not from a run" in cli("--config-path", write_small_job(tmp_path, tiny()), status=1)


def test_a_branch_goes_on_as_its_run_did_or_with_other_data(cli, tiny, tmp_path):
    job = write_small_job(tmp_path, tiny(), run=EVERY_STEP | {"steps": 3})
    cli("--config-path", job)
    first = tmp_path / "run/checkpoints/step_000001"

    def branch(name, *words, status=0):
        own = f"run.dir={tmp_path / name}", f"run.start_from={first}"
        return cli("--config-path", job, *own, *words, status=status)

    assert "other weights" in branch("no", f"model.path={tiny(seed=1)}", status=1)
    assert "trainer.backend megatron" in branch("no", "trainer.backend=hf", status=1)
    assert "must be more" in branch("no", "run.steps=1", status=1)

    write_rows(tmp_path / "new.jsonl", [{"question": f"{n}?"} for n in range(5)])
    branch("other", f"data.train={tmp_path / 'new.jsonl'}", "data.shuffle=false", "run.steps=2")
    episodes = read_lines(tmp_path / "other/episodes/step_000002.jsonl")
    assert {episode["task"]["question"] for episode in episodes} == {"0?", "1?"}

    said = branch("same", "run.steps=2")
    assert "Going on from step 1" in said
    assert "has lost" not in said
    shutil.rmtree(first)
    assert "Resuming after step 2" in branch("same")
    assert_same_weights(tmp_path / "same/export", tmp_path / "run/export")
    rows = read_lines(tmp_path / "same/metrics.jsonl")
    assert [row["step"] for row in rows if "eval/reward" in row] == [1, 2, 3]
