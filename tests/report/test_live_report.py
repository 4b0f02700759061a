import queue
import time

import pytest

from agentic_rl.report import live_report
from agentic_rl.report.live_report import LiveReport
from agentic_rl.runtime.log import printed_by
from tests.support.reports import add_step, runs_in, start_run


@pytest.fixture(autouse=True)
def _without_rest(monkeypatch):
    monkeypatch.setattr(live_report, "_LEAST_REST_S", 0)
    monkeypatch.setattr(live_report, "_MOST_REST_S", 0)


def test_it_is_written_during_the_run_and_after_an_error(tmp_path, warnings):
    model, report = start_run(tmp_path / "model"), tmp_path / "report.html"

    def train():
        with LiveReport(tmp_path, model) as kept:
            add_step(tmp_path, 1)
            kept.step_done(1, {})
            while not report.exists() and not warnings:
                time.sleep(0.05)
            assert runs_in(report)[0]["steps"] == 1
            add_step(tmp_path, 2)
            kept.step_done(2, {})
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train()
    [run] = runs_in(report)
    assert (run["steps"], run["hasTokenizer"], warnings) == (2, True, [])
    assert not list(tmp_path.glob(".report*"))


def test_a_failure_warns_once_and_stops_nothing(tmp_path):
    (start_run(tmp_path) / "report.html").write_text("my notes")
    warnings = queue.Queue()
    with printed_by(warnings.put), LiveReport(tmp_path) as kept:
        kept.step_done(1, {})
        warning = warnings.get(timeout=120)
    assert f"report.html is not up to date: {tmp_path}/report.html is not a rep" in warning
    assert warnings.empty()
    assert (tmp_path / "report.html").read_text() == "my notes"
