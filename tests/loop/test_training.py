"""The loop under faults, with the real trainer and sampler."""

import errno
import shutil
import threading
import time

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from agentic_rl.algorithms.updates import UpdateLog
from agentic_rl.cli.main import main
from agentic_rl.core import gap
from agentic_rl.errors import UserError
from agentic_rl.loop.guards import Guards
from agentic_rl.trainers import saving
from agentic_rl.weights.pieces import open_tensors
from tests.support.jobs import AGENT, read_lines, write_job, write_small_job
from tests.support.without_ray import run_without_ray

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _without_ray(monkeypatch):
    run_without_ray(monkeypatch)


def train(job, *overrides):
    return main(["--config-path", str(job), *overrides])


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def checkpoints(run):
    return sorted(folder.name for folder in run.glob("checkpoints/*"))


def test_a_run_with_every_kind_of_file_damaged_ends_as_the_unbroken_one(tiny, tmp_path, capsys):
    job, run = write_job(tmp_path, tiny(), run={"steps": 4, "save_every": 2}), tmp_path / "run"
    assert train(job) == 0
    unbroken, rows = weights(run / "export"), read_lines(run / "metrics.jsonl")
    shutil.rmtree(run / "export")  # with it, the run is finished and needs no checkpoint
    moments = run / "checkpoints/step_000004/policy/exp_avg/__0_0_0.distcp"
    moments.write_bytes(moments.read_bytes()[:-64] + bytes(64))
    lines = (run / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    lines[1], lines[3] = bytes(len(lines[1])), b"\xff" + lines[3][1:]
    (run / "metrics.jsonl").write_bytes(b"".join(lines))
    for file in (*run.glob("episodes/*"), *run.glob("eval/*"), *run.glob("advantages/*")):
        file.write_bytes(bytes(99))

    assert train(job) == 0

    said = "".join(capsys.readouterr())
    assert "Resuming after step 2" in said
    assert "does not match its checksum" in said
    assert "lost the rows of 1 step(s), the first being step 1" in said
    assert weights(run / "export") == unbroken
    assert checkpoints(run) == ["step_000002", "step_000004"]
    again = [(row["step"], row.get("reward/mean")) for row in read_lines(run / "metrics.jsonl")]
    assert again == [(row["step"], row.get("reward/mean")) for row in rows if row["step"] != 1]
    assert len(read_lines(run / "episodes/step_000003.jsonl")) == 8


@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_a_stop_for_the_gap_saves_the_step_before(tiny, tmp_path, monkeypatch, capsys, method):
    job = write_job(tmp_path, tiny(), algorithm={"name": method}, run={"save_every": 0})
    assert train(job, f"run.dir={tmp_path / 'unbroken'}", "run.steps=1") == 0
    real = UpdateLog.gap
    monkeypatch.setattr(UpdateLog, "gap", lambda log: real(log) | {gap.GUARDED: log._version})

    assert train(job) == 1

    assert "in step 2, sampler and trainer log-probs differ" in capsys.readouterr().err
    assert checkpoints(tmp_path / "run") == ["step_000001"]
    saved = dict(open_tensors(tmp_path / "run/checkpoints/step_000001/policy/weights"))
    assert_close(saved, load_file(tmp_path / "unbroken/export/model.safetensors"), rtol=0, atol=0)


def test_gradients_that_are_not_finite_cannot_trap_a_resume(tiny, tmp_path, capsys):
    agent = AGENT.replace("return sum", 'return (1e37 if task["answer"] in "23" else 1) * sum')
    keys = {"algorithm": {"name": "dr_grpo"}, "guards": {"max_skipped_steps": 0}}
    keys |= {"data": {"shuffle": False}, "run": {"steps": 3, "save_every": 0}}
    job, run = write_job(tmp_path, tiny(), agent, **keys), tmp_path / "run"

    assert train(job) == 1
    assert "more than guards.max_skipped_steps allows" in capsys.readouterr().err
    assert train(job) == 0

    assert checkpoints(run) == ["step_000002"]
    skips = [row.get("policy/skipped_updates", 0) for row in read_lines(run / "metrics.jsonl")]
    assert skips == [0, 0, 1, 0]
    assert all(t.isfinite().all() for t in load_file(run / "export/model.safetensors").values())


def test_steps_go_on_during_a_slow_write_and_a_stop_waits_for_it(tiny, tmp_path, monkeypatch):
    job, run = (
        write_small_job(tmp_path, tiny(), run={"steps": 5, "save_every": 2}),
        tmp_path / "run",
    )
    disk, write, seen = threading.Event(), saving.write_pieces, []

    def slow_write(*args):
        assert disk.wait(60)
        time.sleep(0.05)
        return write(*args)

    def stop_in_step_4(guards, groups, step, staleness):
        if step == 4:
            seen.extend(checkpoints(run))
            disk.set()
            raise UserError("a guard")

    monkeypatch.setattr(saving, "write_pieces", slow_write)
    monkeypatch.setattr(Guards, "after_rollout", stop_in_step_4)
    assert train(job) == 1
    assert seen == [".step_000002.writing"]
    assert checkpoints(run) == ["step_000002", "step_000003"]


def test_a_write_that_fails_in_the_background_stops_the_run(tiny, tmp_path, monkeypatch, capsys):
    job, write = write_small_job(tmp_path, tiny(), run={"save_every": 1}), saving.write_pieces

    def fill_up(pieces, folder, prefix):
        if "step_000001" not in str(folder) and folder.name == "exp_avg":
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(pieces, folder, prefix)

    monkeypatch.setattr(saving, "write_pieces", fill_up)
    assert train(job, "run.steps=9") == 1
    assert "step_000002: No space left on device, on trainer rank 0" in capsys.readouterr().err
    assert checkpoints(tmp_path / "run") == ["step_000001"]
    assert read_lines(tmp_path / "run/metrics.jsonl")[-1]["step"] <= 3
