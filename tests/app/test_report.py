from pathlib import Path

import pytest

from agentic_rl.cli.main import main
from tests.support.reports import add_step, answer, runs_in, start_run


def test_one_run_keeps_its_report_and_several_share_one_here(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for folder in ("a/run", "b/run"):
        for step in (1, 2):
            add_step(start_run(Path(folder)), step, [answer("q", "r", 1.0)])
    assert main(["report", "a/run"]) == 0
    assert main(["report", "a/run", "b/run", "./a/run/"]) == 0
    assert main(["report", "a/run", "--step", "1", "--output", "new/one.html"]) == 0
    assert "The report is a/run/report.html" in capsys.readouterr().out
    assert [run["name"] for run in runs_in(Path("a/run/report.html"))] == ["run"]
    assert [run["name"] for run in runs_in(Path("report.html"))] == ["a/run", "b/run"]
    training = runs_in(Path("new/one.html"))[0]["training"]
    assert ([group["step"] for group in training["groups"]], training["isSampled"]) == ([1], True)
    assert main(["report", "a/run", "--step", "1"]) == main(["report", "a/run", "-o", "out/"]) == 0
    assert runs_in(Path("a/run/report_step_1.html"))[0]["training"] == training
    assert runs_in(Path("a/run/report.html")) == runs_in(Path("out/report.html"))


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("absent", "absent is not a folder"),
        ("empty", "empty is not a run"),
        ("runs", "runs/one is one"),
        ("later", "has format 2; upgrade"),
        ("runs/one --step 7", "no episodes of step 7"),
        ("runs/one -o runs/one/metrics.jsonl", "is not a report, and would be overwritten"),
        ("runs/one -o runs/one/metrics.jsonl/inside", "cannot write"),
    ],
)
def test_bad_input_is_named_and_nothing_is_lost(words, complaint, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    add_step(start_run(Path("runs/one")), 1)
    start_run(Path("later"), versions={"run_format": 2})
    assert main(["report", *words.split()]) == 1
    assert complaint in capsys.readouterr().err
    assert Path("runs/one/metrics.jsonl").read_text() == '{"step": 1}\n'
    assert not list(tmp_path.rglob("*.html*"))
