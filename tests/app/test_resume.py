"""Resuming, through the real command with its trainer in this process."""

import json
import shutil

import pytest
import yaml
from safetensors.torch import load_file, save_file

from agentic_rl.app import train as command
from agentic_rl.cli.main import main
from agentic_rl.errors import ProcessDiedError, UserError
from agentic_rl.loop.checkpoints import Checkpoints
from agentic_rl.runtime.run_record import read_record
from agentic_rl.weights import hub
from tests.support.jobs import AGENT, read_lines, write_job
from tests.support.without_ray import run_without_ray

pytestmark = pytest.mark.slow

WITH_GRADER = AGENT.replace(
    "    return sum", "    from letters import SCALE\n    return SCALE * sum"
)
RUN_WITH_RESTARTS = command._run_with_restarts


def make_project(folder, model):
    shutil.copytree(model, folder / "model")
    (folder / "letters.py").write_text("SCALE = 1\n")
    rollout = {"backend": "embedded", "group_size": 2, "max_new_tokens": 3}
    sections = {"rollout": rollout, "cluster": {"peak_tflops": 1}, "run": {"eval_every": 1}}
    return write_job(folder, "model", WITH_GRADER, **sections)


@pytest.fixture(scope="module")
def original(tiny, tmp_path_factory):
    """A project whose run has finished at step 2. Its copies find it still in place."""
    job = make_project(tmp_path_factory.mktemp("original"), tiny())
    with pytest.MonkeyPatch.context() as patch:
        run_without_ray(patch)
        assert main(["--config-path", str(job)]) == 0
    return job.parent


@pytest.fixture
def project(original, tmp_path):
    return shutil.copytree(original, tmp_path / "deeper/copy")


@pytest.fixture
def train(project, monkeypatch, capsys):
    run_without_ray(monkeypatch)

    def train(*words, status=0, file="params.yaml", verb=()):
        capsys.readouterr()
        found = main([*verb, "--config-path", str(project / file), *words])
        said = "".join(capsys.readouterr())
        assert found == status, said
        return said

    return train


def warnings_in(said):
    """A random model never ends its reply, and may earn equal rewards."""
    lines = (line for line in said.splitlines() if "warning" in line)
    return [line for line in lines if "cut off" not in line and "signal" not in line]


def contents(folder):
    files = (f for f in folder.rglob("*") if f.is_file() and f.name != "report.html")
    return {file.relative_to(folder): file.read_bytes() for file in files}


def tasks_met(run_dir):
    episodes = [e for file in sorted(run_dir.glob("episodes/*")) for e in read_lines(file)]
    return [int(episode["task"]["answer"]) for episode in episodes[::2]]


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def append_tasks(file, numbers):
    with file.open("a") as opened:
        opened.writelines(json.dumps({"question": "?", "answer": str(n)}) + "\n" for n in numbers)


def change_weights(folder):
    weights = load_file(file := folder / "model.safetensors")
    weights["model.layers.1.self_attn.v_proj.weight"] += 1e-3
    save_file(weights, file, metadata={"format": "pt"})


@pytest.mark.parametrize("file", ["params.yaml", "run/config.yaml"])
def test_a_copied_project_resumes_where_it_now_is(original, project, train, file):
    before = contents(original / "run")
    said = train("run.steps=3", file=file)
    assert warnings_in(said) == []
    assert " before, " in said
    assert contents(original / "run") == before
    assert len(read_lines(project / "run/metrics.jsonl")) == 4
    assert str(original) not in (project / "run/config.yaml").read_text()
    train(f"--checkpoint={project / 'run'}", file=file, verb=["eval"])
    assert (project / "run/evaluations").exists()


def test_the_same_contents_under_other_names_are_no_change(project, train):
    (project / "model").rename(project / "base")
    (project / "agent.py").rename(project / "mine.py")
    edit(project / "letters.py", "SCALE = 1", "SCALE  =  1  # a comment")
    rows = [dict(reversed(row.items())) for row in read_lines(project / "train.jsonl")]
    (project / "tasks.json").write_text(json.dumps(rows, indent=1))
    moved = {"model.path": "base", "agent.path": "mine.py:solve", "data.train": "tasks.json"}
    said = train("run.steps=3", *(f"{key}={project / name}" for key, name in moved.items()))
    assert warnings_in(said) == []


def reorder(file):
    first, *rest = file.read_text().splitlines(keepends=True)
    file.write_text("".join([*rest, first]))


def cut(file):
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:-1]))


def edit_and_append(file):
    edit(file, "what is 6", "what is six")
    append_tasks(file, [7])


def swap_tokens(file):
    tokenizer = json.loads(file.read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    file.write_text(json.dumps(tokenizer))


@pytest.mark.parametrize(
    ("name", "change", "part"),
    [
        ("model", change_weights, "weights"),
        ("model/tokenizer.json", swap_tokens, "tokenizer"),
        ("train.jsonl", reorder, "tasks"),
        ("train.jsonl", cut, "tasks"),
        ("train.jsonl", edit_and_append, "tasks"),
    ],
)
def test_other_contents_at_the_same_path_are_refused(project, train, name, change, part):
    before = contents(project / "run")
    change(project / name)
    for verb in ([], ["check"]):
        assert f"does not have the {part} of the run" in train("run.steps=3", status=1, verb=verb)
    assert contents(project / "run") == before


def test_appended_tasks_join_the_pass_under_way(project, train):
    append_tasks(project / "train.jsonl", [7, 8])
    [warning] = warnings_in(train("run.steps=3"))
    assert "data.train: 2 task(s) were appended after step 2" in warning
    append_tasks(project / "train.jsonl", [9])
    train("run.steps=4")
    said = train("run.steps=5")
    assert (warnings_in(said), " before, " in said) == ([], True)
    assert sorted(tasks_met(project / "run")) == list(range(10))


@pytest.mark.parametrize("mended", [[], [7, 8]])
def test_appended_tasks_can_be_mended_until_they_are_in_a_checkpoint(project, train, mended):
    before = (tasks := project / "train.jsonl").read_text()
    tasks.write_text(before + '{"wrong": "column"}\n' * 99)
    said = train("run.steps=3", "guards.max_failure_rate=0", status=1)
    assert "episodes failed in step 3" in said
    tasks.write_text(before)
    append_tasks(tasks, mended)
    train("run.steps=5")
    assert sorted(tasks_met(project / "run")[: 7 + len(mended)]) == [*range(7), *mended]
    if mended:
        tasks.write_text(before)
        assert "does not have the tasks" in train("run.steps=6", status=1)


def test_a_run_that_was_extended_is_not_finished_by_its_last_row(project, train, monkeypatch):
    async def full_disk(*_):
        raise UserError("cannot write")

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "begin_save", full_disk)
        train("run.steps=3", status=1)
    assert "Resuming after step 2" in train("run.steps=3")
    assert read_record(project / "run").exported_step == 3


@pytest.mark.parametrize(
    ("name", "old", "new", "warning", "scores"),
    [
        ("letters.py", "= 1", "= 100", "agent.path: its code changed", 2),
        ("test.jsonl", "what is 8", "and 8", "data.eval: its held-out tasks changed", 1),
        ("model/chat_template.jinja", "m.role", "m.role | upper", "its template changed", 2),
        ("params.yaml", "rollout:\n", "rollout:\n  eval_samples: 2\n", "was 1 up to step 2", 1),
        ("params.yaml", "max_new_tokens: 3", "max_new_tokens: 4", "was 3 up to step 2", 2),
    ],
)
def test_no_before_and_after_spans_a_change(project, train, name, old, new, warning, scores):
    edit(project / name, old, new)
    [warned] = warnings_in(said := train("run.steps=3"))
    assert warning in warned
    assert " before, " not in said
    said = train("run.steps=4")  # and a later resume remembers
    *_, third, fourth = (row["eval/reward"] for row in read_lines(project / "run/metrics.jsonl"))
    assert f"Held-out reward: {third:.3f} at step 3, {fourth:.3f} at step 4" in said
    record = read_record(project / "run")
    assert list(record.rescored_from.values()) == [[3]] * scores
    assert [change.after_step for change in record.changes] == [2]


def test_a_resume_names_what_changed_and_refuses_another_runs_settings(train):
    assert "run.seed is 1, but the run in" in train("run.steps=3", "run.seed=1", status=1)
    said = train("run.steps=3", "trainer.lr=0.5", "trainer.lr_schedule=linear")
    assert "trainer.lr was 0.01 up to step 2, and is now 0.5" in said
    assert "the learning rate now decays over 3 steps" in said
    assert " before, " in said


def test_a_command_that_trains_nothing_changes_nothing(project, train):
    before = contents(project / "run")
    said = train("trainer.lr=0.5", "model.dtype=bfloat16")
    assert "trainer.lr was 0.01, and is now 0.5, but the run has all its steps" in said
    assert warnings_in(train()) == []
    assert contents(project / "run") == before


def test_an_export_that_was_moved_away_is_written_again(project, train):
    before = contents(project / "run")
    shutil.rmtree(project / "run/export")
    train("trainer.lr=0.5")
    for name in before:
        if name.parts[0] in ("export", "config.yaml"):
            assert (project / "run" / name).read_bytes() == before[name], name


@pytest.mark.parametrize("has_export", [True, False])
def test_a_later_model_is_not_replaced_by_an_earlier_one(project, train, has_export):
    train("run.steps=4", "run.save_every=0")  # which leaves the checkpoint of step 2
    if not has_export:
        shutil.rmtree(project / "run/export")
    before = contents(project / "run")
    assert "is already at step 4" in train("run.steps=3", status=1)
    assert "finished steps would be replaced" in train("run.steps=5", "trainer.lr=1", status=1)
    if has_export:
        assert "has all its 4 steps" in train("run.steps=4")
    assert contents(project / "run") == before
    assert "Resuming after step 2" in train("run.steps=5")


def unfinish(run_dir):
    """As if it had been killed on its way to step 9, before any checkpoint."""
    for name in ("checkpoints", "export", "best"):
        shutil.rmtree(run_dir / name)
    edit(run_dir / "run.json", '"exported_step": 2', '"exported_step": null')
    edit(run_dir / "config.yaml", "  steps: 2", "  steps: 9")


def test_a_finished_run_whose_models_were_moved_away_keeps_its_records(project, train):
    for name in ("checkpoints", "export"):
        shutil.rmtree(project / "run" / name)
    before = contents(project / "run")
    assert "holds a finished run" in train("run.steps=3", status=1)
    assert "algorithm.name is rloo" in train("algorithm.name=rloo", status=1)
    assert contents(project / "run") == before


def test_without_a_checkpoint_only_the_same_job_starts_again(project, train):
    unfinish(project / "run")
    assert "run.seed is 1" in train("run.seed=1", status=1)
    edit(project / "run/config.yaml", "save_every: 10", "save_every: 1")
    assert "their checkpoints are gone" in train(status=1)
    edit(project / "run/config.yaml", "save_every: 1\n", "save_every: 10\n")
    assert "stopped at step 2 with no checkpoint" in train("run.steps=1")


def test_a_run_that_trained_no_step_gives_way_unless_it_has_feedback(project, train):
    unfinish(project / "run")
    (project / "run/metrics.jsonl").write_text('{"step": 0, "eval/reward": 0.5}\n')
    change_weights(project / "model")
    (project / "run/feedback.db").touch()
    assert "does not have the weights" in train(status=1)
    (project / "run/feedback.db").unlink()
    assert warnings_in(train("run.steps=1", "run.seed=1")) == []


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.yaml", "mine: 1", "not from a run"),
        ("run.json", "{}", "not from a run"),
        ("step_3", "", "not from a run"),
        ("config.yaml", "versions: {run_format: 2}", "has format 2"),
        ("run.json", '{"format_version": 2}', "has format 2"),
    ],
)
def test_files_that_are_not_ours_are_not_overwritten(project, train, name, content, message):
    (folder := project / "mine").mkdir()
    (folder / name).write_text(content)
    assert message in train(f"run.dir={folder}", status=1)
    assert (folder / name).read_text() == content


def test_a_run_cannot_live_in_what_another_replaces(project, train):
    assert "belongs to the run in" in train(f"run.dir={project}/run/export/next", status=1)
    assert not (project / "run/export/next").exists()


@pytest.mark.parametrize("name", ["config.yaml", "run.json"])
def test_a_damaged_record_blocks_no_resume_and_admits_no_other_job(project, train, name):
    (file := project / "run" / name).write_bytes(bytes(file.stat().st_size))
    assert "run.seed is 1" in train("run.steps=3", "run.seed=1", status=1)
    reorder(tasks := project / "train.jsonl")
    assert "does not have the tasks" in train("run.steps=3", status=1)
    for _ in range(6):
        reorder(tasks)
    assert "Resuming after step 2" in train("run.steps=3")
    assert yaml.safe_load(file.read_text())


def test_a_resume_gets_the_hubs_recorded_revision(project, train, monkeypatch):
    commits = {c: shutil.copytree(project / "model", project / c) for c in ("a" * 40, "b" * 40)}
    change_weights(commits["b" * 40])
    monkeypatch.setattr(
        hub, "snapshot_download", lambda _, revision, **__: commits[revision or head]
    )
    words = ["model.path=owner/name", f"run.dir={project / 'hub'}", "algorithm.name=opd"]
    words.append("distillation.teachers.big=owner/teacher")
    head = "b" * 40  # a start that fails holds on to no revision
    assert "episodes failed" in train(*words, "agent.timeout_s=1e-9", status=1)
    head = "a" * 40
    train(*words, "run.steps=1")
    head = "b" * 40
    assert warnings_in(train(*words)) == []
    assert {own.revision for own in read_record(project / "hub").inputs} == {"a" * 40, None}


def test_stages_and_teachers_are_known_by_their_contents(project, train):
    teacher, other = (shutil.copytree(project / "model", project / name) for name in "ab")
    shutil.copy(project / "test.jsonl", more := project / "more.jsonl")
    stages = f"[{{steps: 1}}, {{steps: 1, data: {more}, algorithm: {{name: opd}}}}]"
    words = [f"curriculum.stages={stages}", f"run.dir={project / 'staged'}", "data.eval=null"]
    train(*words, f"distillation.teachers.t={teacher}")
    for folder in (teacher, other):
        change_weights(folder)
    said = train(*words, f"distillation.teachers.t={teacher}", "run.steps=4", status=1)
    assert f"distillation.teachers.t: {teacher} does not have the weights" in said
    append_tasks(more, [10])
    said = train(*words, f"distillation.teachers.t={other}", "run.steps=4")
    assert "distillation.teachers.t: its weights changed" in said
    met = tasks_met(project / "staged")
    assert sorted(met[2:4] + met[6:]) == [7, 8, 9, 10]
    reorder(more)
    said = train(*words, f"distillation.teachers.t={other}", "run.steps=5", status=1)
    assert "curriculum.stages[1].data" in said


def test_replayed_episodes_may_only_be_added_to(project, train):
    words = [f"rollout.replay={project / 'run'}", f"run.dir={project / 'again'}", "data.eval=null"]
    train(*words, "run.steps=1")
    assert "rollout.replay:" not in train(*words, "run.steps=2")
    reorder(project / "run/episodes/step_000001.jsonl")
    assert "does not have the episodes" in train(*words, status=1)


def test_a_restart_does_not_load_other_weights(project, train, monkeypatch):
    def die(*_):
        change_weights(project / "model")
        raise ProcessDiedError("trainer", "killed")

    monkeypatch.setattr(command, "_run_with_restarts", RUN_WITH_RESTARTS)
    monkeypatch.setattr("agentic_rl.cluster.ray_cluster.PrivateRay.running", die)
    assert "does not have the weights" in train("run.steps=3", status=1)
