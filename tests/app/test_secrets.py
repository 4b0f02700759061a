"""A key that a run uses is in nothing that the run prints or leaves behind."""

import json

import pytest
from tokenizers import Tokenizer

from agentic_rl.report.html import describe_runs
from tests.support.jobs import read_lines, run, write_job
from tests.support.reports import add_step, answer, start_run

OLD, NEW = "made-up-5c1e90aa77", "made-up-b83d02fe41"
BODY = '{signature: "${oc.env:SEARCH_API_KEY}"}'
AGENT = """
import os
async def solve(task, chat):
    key = os.environ["SEARCH_API_KEY"]
    print("asking with", key)
    reply = await chat.complete([{"role": "user", "content": f"the tool said {key}"}])
    if task["answer"] in "07":
        raise ConnectionError(f"no answer from https://search.example/{key}/find")
    return len(set(reply.text))
"""


@pytest.mark.slow
def test_a_key_is_hidden_everywhere_and_may_be_rotated(tiny, tmp_path):
    keys = {"data": {"shuffle": False}, "guards": {"max_failure_rate": 0.9}}
    job, run_dir = write_job(tmp_path, tiny(), AGENT, **keys), tmp_path / "run"
    job.write_text(job.read_text().replace("model:\n", f"model:\n  extra_body: {BODY}\n"))

    first = run(job, "run.steps=1", SEARCH_API_KEY=OLD)
    second = run(run_dir / "config.yaml", "run.steps=2", SEARCH_API_KEY=NEW)

    said = first.stdout + first.stderr + second.stdout + second.stderr
    assert "search.example/(hidden:SEARCH_API_KEY)/find" in said
    assert "asking with (hidden:SEARCH_API_KEY)" in said
    assert "is now" not in said
    assert "${oc.env:SEARCH_API_KEY}" in (run_dir / "config.yaml").read_text()
    tokenizer = Tokenizer.from_file(str(run_dir / "tokenizer.json"))
    turns = (t for e in read_lines(run_dir / "episodes/step_000001.jsonl") for t in e["turns"])
    texts = [said, json.dumps(describe_runs([run_dir], ()))]
    texts += [tokenizer.decode(turn["context_ids"]) for turn in turns]
    texts += [file.read_text("latin-1") for file in run_dir.rglob("*") if file.is_file()]
    assert not [text for text in texts if OLD in text or NEW in text]


def test_a_report_hides_a_key_that_was_saved_before(tmp_path, monkeypatch):
    add_step(start_run(tmp_path), 1, [answer(f"use {OLD}", "no", 1.0)])
    assert OLD in json.dumps(describe_runs([tmp_path], ()))
    monkeypatch.setenv("SEARCH_API_KEY", OLD)
    assert OLD not in json.dumps(describe_runs([tmp_path], ()))
    add_step(tmp_path, 2, [answer(f"use {OLD}", "no", 1.0)])
    assert OLD not in (tmp_path / "episodes/step_000002.jsonl").read_text()
