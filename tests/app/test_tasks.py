"""Several data sets, through the real command."""

import shutil

import pytest

from agentic_rl.errors import UserError
from tests.support.jobs import AGENT, load_config, read_lines, write_rows, write_small_job

# Easy tasks are always solved, and one held-out task always fails.
BY_KIND = AGENT.replace(
    "    return sum",
    '    assert task["question"] != "broken"\n'
    '    if task["data_source"] == "easy/v1":\n'
    "        return 1.0\n"
    "    return sum",
)
MIX = ["easy.jsonl", {"path": "hard/*.jsonl", "weight": 2}]


@pytest.fixture
def job(tiny, tmp_path):
    def rows(source, questions):
        return [{"question": str(question), "data_source": source} for question in questions]

    folder = tmp_path / "project"
    write_rows(folder / "easy.jsonl", rows("easy/v1", "ab"))
    write_rows(folder / "hard/0.jsonl", rows("hard", [1, 2, 3, "7" * 200]))
    write_rows(folder / "hard/1.jsonl", rows("hard", [4, 5, 6]))
    write_rows(folder / "near.jsonl", rows("easy/v1", ["c", "broken"]))
    write_rows(folder / "far.jsonl", rows("easy/v1", "d") + rows("hard", [8]))
    data = {"train": MIX, "eval": {"near": "near.jsonl", "far": "far.jsonl"}, "skip_solved": 1}
    rollout = {"max_context_tokens": 100, "tasks_per_step": 3}
    run = {"steps": 99, "epochs": 2, "save_every": 1}
    return write_small_job(folder, tiny(), BY_KIND, data=data, rollout=rollout, run=run)


@pytest.mark.slow
def test_a_weighted_mix_with_skipped_tasks_resumes_exactly(cli, job, tmp_path):
    said = cli("--config-path", job, f"run.dir={tmp_path / 'unbroken'}")
    assert "1 of the 7 prompts in" in said
    assert "hard/0.jsonl, line 4" in said
    rows = read_lines(tmp_path / "unbroken/metrics.jsonl")
    assert rows[-1]["step"] == 6  # twice 8 tasks, 3 at a time
    assert sum(row.get("tasks/skipped", 0) for row in rows) >= 2
    assert (rows[1]["train/easy/tasks"], rows[1]["train/hard/tasks"]) == (1, 2)
    assert (rows[1]["train/easy/reward"], rows[1]["tasks/too_long"]) == (1, 1)
    assert not any(row.get("episodes/failed") for row in rows)
    first = rows[0]
    assert first["eval/near/reward"] == 0.5
    assert first["eval/data_source/easy/v1/reward"] == pytest.approx(2 / 3)
    assert first["eval/far/reward"] == (1 + first["eval/data_source/hard/reward"]) / 2
    assert first["eval/reward"] == pytest.approx((0.5 + first["eval/far/reward"]) / 2)

    cli("--config-path", job, "run.steps=3")
    moved = shutil.move(job.parent, tmp_path / "moved")
    assert "with weights" in cli(
        "--config-path", moved / job.name, "data.train.1.weight=3", status=1
    )
    said = cli("--config-path", moved / "run/config.yaml", "run.steps=99")
    assert "Resuming after step 3" in said
    assert " was " not in said
    for name in ("episodes/step_000006.jsonl", "export/model.safetensors"):
        assert (moved / "run" / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()


def test_sets_on_the_command_line_are_relative_to_the_working_directory(job, monkeypatch):
    monkeypatch.chdir(folder := job.parent / "hard")
    words = ["data.train=[0.jsonl, {path: '1.*', weight: 3}]", "data.eval.far=1.jsonl"]
    data = load_config(job, words).data
    assert data.train == [f"{folder}/0.jsonl", {"path": f"{folder}/1.*", "weight": 3}]
    assert data.eval == {"near": f"{job.parent}/near.jsonl", "far": f"{folder}/1.jsonl"}
    assert load_config(job, ["data.eval={one: 0.jsonl}"]).data.eval == {"one": f"{folder}/0.jsonl"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("data.train=[]", "data.train should be a path, or a list"),
        ("data.train=[{path: easy.jsonl, weight: 0}]", "weight: a number above 0"),
        ("data.train=[{path: easy.jsonl, wieght: 2}]", "data.train"),
        ("data.train=[easy.jsonl, eazy.jsonl]", "eazy.jsonl does not exist; did you mean"),
        ("data.train=hard/*.csv", "matches no files"),
        ("data.eval={parts: far.jsonl}", "other names than"),
        ("data.eval={far: [far.jsonl]}", "names with a path each"),
        ("data.skip_solved=true", "data.skip_solved should be a number"),
        ("data.sampler=agent.py:Own", "cannot go with data.sampler"),
        ("run.epochs=0", "run.epochs should be greater than 0"),
        ("run.keep_best=reward/mean", "should be a metric under eval/"),
        ("run.patience=2|data.eval=null", "run.patience needs data.eval"),
        ("run.patience=2|run.eval_every=0", "needs run.keep_best and run.eval_every"),
        ("run.start_from=hard/nothing", "run.start_from: .* does not exist"),
        ("agent.options=3", "agent.options should be a valid dictionary"),
        ("agent.setup=open", "agent.setup your own, as file.py:name"),
        (
            "reward_model.path=hard|reward_model.replicas=0|cluster.placement=disaggregated",
            "above 0",
        ),
        ("reward_model.path=hard|rollout.sleep_level=2", "sleep_level must be 1"),
    ],
)
def test_a_bad_value_is_named(job, monkeypatch, words, message):
    monkeypatch.chdir(job.parent)
    with pytest.raises(UserError, match=message):
        load_config(job, words.split("|"))


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("data.eval=hard/1.jsonl", "and data.eval both take in"),
        ("data.metrics_by=sorce", "has a sorce; the first has question, data_source"),
        ("data.prompt_column=text", "data.prompt_column: no task"),
        ("rollout.max_prompt_tokens=2", "2 of the 2 prompts in"),
    ],
)
def test_data_that_cannot_be_meant_is_refused(cli, job, monkeypatch, word, message):
    monkeypatch.chdir(job.parent)
    assert message in cli("--config-path", job, word, status=1)
    assert not (job.parent / "run").exists()
