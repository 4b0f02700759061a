import json
import os

import pytest
import torch
from safetensors.torch import load_file

from agentic_rl.cli.main import main
from tests.support.jobs import AGENT, read_lines, run, write_job


def test_it_runs_the_agent_in_this_process_and_marks_what_is_trained(tiny, tmp_path, capsys):
    agent = "import os\n" + AGENT.replace("return sum", "return os.getpid() + 0 * sum")
    job, saved = write_job(tmp_path, tiny(), agent), tmp_path / "saved.jsonl"
    words = ["rollout", "--config-path", str(job), "--samples", "3", "--save", str(saved)]
    assert main(words) == 0
    output = capsys.readouterr().out
    assert output.count("<|im_start|>assistant\n«") == 2 * 3 * 2
    assert "train.jsonl, line 2: truncated" in output
    assert [episode["reward"] for episode in read_lines(saved)] == [os.getpid()] * 6
    assert main(words) == 1
    assert not (tmp_path / "run").exists()


def test_a_blocking_agent_needs_the_gateway(tiny, tmp_path, capsys):
    job = write_job(tmp_path, tiny(), "def solve(task, chat): ...")
    assert main(["rollout", "--config-path", str(job)]) == 1
    assert "needs gateway.enabled" in capsys.readouterr().err


@pytest.mark.slow
def test_replaying_a_runs_episodes_gives_its_weights(tiny, tmp_path):
    job = write_job(tmp_path, tiny(), data={"eval": None}, trainer={"adam_eps": 1e-3})
    run(job)
    file = tmp_path / "run/episodes/step_000002.jsonl"
    (tmp_path / "agent.py").write_text("async def solve(task, chat): raise SystemExit")
    replay = (f"rollout.replay={tmp_path / 'run'}", f"run.dir={tmp_path / 'again'}")
    assert "episodes of 2 step(s)" in run(job, *replay, "run.steps=3", status=1).stderr
    sound, foreign = file.read_text(), read_lines(file)[0]
    foreign["turns"][0]["sampled_ids"] = [100] * len(foreign["turns"][0]["sampled_ids"])
    file.write_text(json.dumps(foreign))
    assert "step_000002.jsonl, line 1: its ids do not spell" in run(job, *replay, status=1).stderr
    file.write_text(sound)
    assert "Resuming after step 1" in run(job, *replay).stdout
    weights = (load_file(tmp_path / name / "export/model.safetensors") for name in ("run", "again"))
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


def test_a_replay_may_not_overwrite_its_source(tiny, tmp_path, capsys):
    (saved := tmp_path / "run/episodes/step_000001.jsonl").parent.mkdir(parents=True)
    saved.write_text("edited")
    job = write_job(tmp_path, tiny(), rollout={"replay": "run"}, run={"steps": 1})
    assert main(["--config-path", str(job)]) == 1
    assert ("would overwrite" in capsys.readouterr().err, saved.read_text()) == (True, "edited")
