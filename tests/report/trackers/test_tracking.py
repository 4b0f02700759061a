"""Whatever a tracker's library does, the run goes on. This `wandb` does as a step's metrics say."""

import json
from dataclasses import replace

import psutil
import pytest

from agentic_rl.errors import UserError
from agentic_rl.report.trackers.tracker import TrackerSettings
from agentic_rl.report.trackers.tracking import Tracking, check_trackers
from tests.support.jobs import read_lines

FAULTY = """
import json, os, time
Settings = dict

class init:
    def __init__(self, id, dir, project, **_):
        if project == "needs a login":
            input("Key: ")
        self.id, self.file = id, dir / "calls.jsonl"
        (dir / "pid").write_text(str(os.getpid()))

    def define_metric(self, *_, **__):
        print("its own chatter")

    def log(self, row):
        self.calls = getattr(self, "calls", 0) + 1
        if "raise" in row or self.calls <= row.get("down_for", 0):
            raise ConnectionError("no\\nroute")
        if "crash" in row or ("crash_once" in row and not self.file.exists()):
            self.file.touch()
            os._exit(7)
        if "hang" in row:
            time.sleep(600)
        self.finish(**row)

    def finish(self, **call):
        with self.file.open("a") as file:
            print(json.dumps({"id": self.id, **call}), file=file)
"""


class Runs:
    def __init__(self, folder, warnings):
        self.settings = TrackerSettings(folder, "project", "run", {}, timeout_s=60)
        self.warnings = warnings

    def track(self, *rows, earlier=None, **settings):
        with self.tracking(earlier, **settings) as tracking:
            for row in rows:
                tracking.step_done(row["step"], {key: row[key] for key in row if key != "step"})

    def tracking(self, earlier=None, **settings):
        settings = replace(self.settings, **settings)
        return Tracking(["wandb"], settings, earlier and (lambda: earlier))

    def got(self, key):
        calls = read_lines(self.settings.folder / "wandb/calls.jsonl")
        return [call[key] for call in calls if key in call]


@pytest.fixture
def runs(tmp_path, monkeypatch, warnings):
    (tmp_path / "wandb.py").write_text(FAULTY)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    return Runs(tmp_path / "trackers", warnings)


def steps(*numbers):
    return [{"step": number, "reward": 0.5} for number in numbers]


def test_a_librarys_output_goes_to_its_log(runs, capfd):
    runs.track(*steps(1, 2))
    assert (runs.got("step"), runs.got("exit_code"), runs.warnings) == ([1, 2], [0], [])
    assert capfd.readouterr() == ("", "")
    assert "its own chatter" in (runs.settings.folder / "wandb.log").read_text()


def test_a_runs_error_passes_through_and_marks_the_tracker_run(runs):
    with pytest.raises(KeyError), runs.tracking():
        raise KeyError
    assert runs.got("exit_code") == [1]


def test_a_prompt_for_a_login_is_a_warning(runs):
    runs.track(*steps(1), project="needs a login")
    [warning] = runs.warnings
    assert warning.startswith("the wandb tracker did not start (EOFError")
    assert warning.endswith(f"see {runs.settings.folder / 'wandb.log'}")


def test_a_tracker_run_that_cannot_be_continued_comes_with_a_way_out(runs):
    runs.track(*steps(1))
    runs.track(*steps(2), earlier=steps(1), project="needs a login")
    [warning] = runs.warnings
    assert f"deleting {runs.settings.folder / 'wandb.json'}" in warning


@pytest.mark.parametrize("calls", [1, 3, 7])
def test_steps_that_met_an_outage_are_sent_again_in_order(runs, calls):
    runs.track(*({"step": step, "down_for": calls} for step in (1, 2, 3, 4)))
    [warning] = runs.warnings
    assert "gets it again later (step 1: ConnectionError: no route)" in warning
    assert runs.got("step") == [1, 2, 3, 4]


def test_a_step_that_failed_while_others_arrived_is_sent_at_the_end(runs):
    runs.track({"step": 1, "down_for": 4}, *steps(2, 3))
    assert runs.got("step") == [2, 3, 1]


def test_steps_that_are_always_refused_hold_up_no_other_and_wait_for_a_resume(runs):
    runs.track({"step": 1, "raise": 1}, {"step": 2, "raise": 1}, *steps(3, 4))
    assert "is missing steps from step 1, 2 in all" in runs.warnings[-1]
    runs.track(earlier=steps(1, 2, 3, 4))
    runs.track(*steps(5), earlier=steps(1, 2, 3, 4))
    assert runs.got("step") == [3, 4, 1, 2, 5]


def test_a_process_that_died_is_replaced_and_gets_the_step(runs):
    runs.track({"step": 1, "crash_once": 1}, *steps(2))
    assert (runs.got("step"), len(set(runs.got("id"))), runs.got("exit_code")) == ([1, 2], 1, [0])


@pytest.mark.parametrize(
    ("name", "project"), [("swanlab", "项目"), ("swanlab", "a b"), ("wandb", "team/a")]
)
def test_a_project_name_that_a_library_would_refuse(name, project):
    check_trackers([name], "My-run_1.0")
    check_trackers(["mlflow"], project)
    with pytest.raises(UserError, match=f"trackers.project: {name} refuses"):
        check_trackers([name], project)


def test_after_a_crash_the_resumed_run_sends_what_is_missing(runs):
    runs.track(*steps(1), {"step": 2, "crash": 1}, *steps(3))
    [warning] = runs.warnings
    assert "stopped (its process ended with status 7)" in warning
    runs.track(*steps(4), earlier=steps(1, 2, 3))
    assert runs.got("step") == [1, 2, 3, 4]
    assert len(set(runs.got("id"))) == 1


def test_a_row_that_has_gained_an_evaluation_is_sent_again(runs):
    runs.track(*steps(1))
    runs.track(earlier=[{"step": 1, "reward": 0.5, "eval": 1}])
    assert (runs.got("step"), runs.got("eval")) == ([1, 1], [1])


def test_a_run_that_starts_over_is_another_tracker_run(runs):
    runs.track(*steps(1))
    runs.track(*steps(1))
    assert len(set(runs.got("id"))) == 2


@pytest.mark.slow
def test_one_that_hangs_is_ended(runs):
    runs.track({"step": 1, "hang": 1}, timeout_s=3)
    assert "was stopped as it had not finished after 3 s" in runs.warnings[-1]
    assert not psutil.pid_exists(int((runs.settings.folder / "wandb/pid").read_text()))


@pytest.mark.parametrize("text", ["{", "[]", json.dumps({"format": 2})])
def test_a_bookmark_that_cannot_be_read_is_named_and_kept(runs, text):
    runs.settings.folder.mkdir()
    (file := runs.settings.folder / "wandb.json").write_text(text)
    runs.track(*steps(2), earlier=steps(1))
    [warning] = runs.warnings
    assert f"cannot read {file}" in warning
    assert file.read_text() == text


def test_a_folder_of_logs_is_not_taken_for_the_package(tmp_path, monkeypatch):
    (tmp_path / "absent").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match="absent is not installed; run: pip install absent"):
        check_trackers(["json", "absent"], "project")
