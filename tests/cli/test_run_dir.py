import pytest

from agentic_rl.cli.run_dir import check_continues, locked, save_config
from agentic_rl.core.errors import UserError
from agentic_rl.loop.checkpoints import RunState
from tests.support.jobs import load_config, write_job

STATE = RunState(step=3, groups_taken=6, algorithm={})


@pytest.fixture
def file(tmp_path):
    file = write_job(tmp_path, "owner/name")
    save_config(load_config(file, []))
    return file


def warnings_for(file, state, *overrides):
    warnings = []
    check_continues(load_config(file, list(overrides)), state, warnings.append)
    return warnings


def test_a_resume_names_what_changed_and_refuses_another_runs_settings(file):
    assert warnings_for(file, STATE, "run.steps=9") == []
    assert "now decays" in warnings_for(file, STATE, "run.steps=9", "trainer.lr_schedule=linear")[1]
    [warning] = warnings_for(file, STATE, "trainer.lr=0.5")
    assert warning == "trainer.lr was 0.01 up to step 3, and is now 0.5"
    with pytest.raises(UserError, match=r"run\.seed is 1, but the run in .* has 0"):
        warnings_for(file, STATE, "run.seed=1")


def test_without_a_checkpoint_only_an_unfinished_run_is_started_again(file):
    assert warnings_for(file, None, "run.seed=1") == []
    (file.parent / "run/export").mkdir()
    with pytest.raises(UserError, match="holds a finished run"):
        warnings_for(file, None)


@pytest.mark.parametrize(
    ("content", "message"),
    [("mine: 1", "not from a run"), ("versions: {run_format: 2}", "has format 2")],
)
def test_files_that_are_not_ours_are_not_overwritten(file, content, message):
    (file.parent / "run/config.yaml").write_text(content)
    with pytest.raises(UserError, match=message):
        warnings_for(file, None)


def test_one_process_at_a_time(tmp_path):
    with locked(tmp_path), pytest.raises(UserError, match="another process"), locked(tmp_path):
        pass
