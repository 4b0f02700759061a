"""Routing replay in a whole run, whose sampler takes other experts than its router would."""

import pytest

from agentic_rl.cluster.trainer import TrainerActor
from agentic_rl.samplers.embedded import forest
from tests.support.jobs import read_lines, write_small_job
from tests.support.routes import change_choices

pytestmark = pytest.mark.slow


@pytest.fixture
def job(tiny, tmp_path, monkeypatch):
    def load_perturbed(*args, load=forest.load_decoder):
        change_choices(model := load(*args), lambda _, chosen: (chosen + 1) % 4)
        return model

    monkeypatch.setattr(forest, "load_decoder", load_perturbed)
    config = write_small_job(tmp_path, tiny("qwen3-moe"), algorithm={"kl_coef": 0.1})
    return "--config-path", config


def test_only_the_policy_replays_and_a_run_resumes_exactly(cli, job, tmp_path, monkeypatch):
    def run_pass(actor, role, share, loss, routes, plain=TrainerActor.run_pass):
        passes.add((role, bool(routes)))
        return plain(actor, role, share, loss, routes)

    passes = set()
    monkeypatch.setattr(TrainerActor, "run_pass", run_pass)
    cli(*job)
    assert passes == {("policy", True), ("reference", False)}
    for step in read_lines(tmp_path / "run/metrics.jsonl")[1:]:
        assert step["logprob_gap/max"] < 1e-4 < step["policy/grad_norm"]
    for steps in (1, 2):
        cli(*job, f"run.dir={tmp_path / 'resumed'}", f"run.steps={steps}")
    whole, resumed = (tmp_path / name / "export/model.safetensors" for name in ("run", "resumed"))
    assert whole.read_bytes() == resumed.read_bytes()


def test_without_it_the_gap_stops_the_run(cli, job):
    assert "guards.max_mean_logprob_gap" in cli(*job, "trainer.replay_routes=false", status=1)
