"""The four real libraries, offline, through a run that goes back to step 2 when it resumes."""

import json
import os
from unittest import mock

import pytest

from agentic_rl.report.trackers.libraries import LIBRARIES
from agentic_rl.report.trackers.tracker import TrackerSettings
from agentic_rl.report.trackers.tracking import Tracking
from agentic_rl.runtime.log import printed_by
from tests.support import trackers

pytestmark = pytest.mark.slow

FIRST, RESUMED = [(1, 0.25), (2, 0.5), (3, 0.125)], [(3, 0.75), (4, 1.0)]
ODD_NAMES = {"agent/正确 (%)": 1.0, "episodes/failed": 1, "episodes/failed/timeout": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    offline = {"WANDB_MODE": "offline", "SWANLAB_MODE": "offline", "MLFLOW_TRACKING_URI": ""}
    with mock.patch.dict(os.environ, offline, HOME=str(home), NETWORK_LOG=str(home / "network")):
        first = track(home / "trackers", FIRST, {"run.steps": 3}, None)
        earlier = [{"step": step, "reward/mean": value} for step, value in FIRST[:2]]
        assert track(home / "trackers", RESUMED, {"run.steps": 4}, lambda: earlier) == first
    return home / "trackers"


def track(folder, points, config, earlier_rows):
    """Returns the ids of the trackers' runs."""
    warnings, settings = [], TrackerSettings(folder, "project", "run", config, timeout_s=200)
    with printed_by(warnings.append), Tracking(LIBRARIES, settings, earlier_rows) as tracking:
        for step, value in points:
            tracking.step_done(step, ODD_NAMES | {"reward/mean": value})
    assert warnings == []
    return [json.loads((folder / f"{name}.json").read_text())["run_id"] for name in LIBRARIES]


def test_tensorboard_replaces_a_repeated_step(folder):
    assert trackers.tensorboard_points(folder / "tensorboard", "reward/mean") == FIRST[:2] + RESUMED


@pytest.mark.parametrize("name", ["swanlab", "wandb", "mlflow"])
def test_the_others_get_every_step_that_was_run(folder, name):
    read = getattr(trackers, f"{name}_points")
    assert read(folder / name, "reward/mean") == FIRST + RESUMED


def test_mlflow_keeps_odd_names_and_a_changed_setting(folder):
    for name in ("agent/正确 ___", "episodes/failed", "episodes/failed.timeout"):
        assert len(trackers.mlflow_points(folder / "mlflow", name)) == 5
    settings = (folder / "mlflow").rglob("run.steps")
    assert {file.parent.name: file.read_text() for file in settings} == {"params": "3", "tags": "4"}


def test_none_contacts_another_host(folder):
    log = folder.with_name("network").read_text()
    assert all(f"trackers.process {name}" in log for name in LIBRARIES)
    assert "outside" not in log
