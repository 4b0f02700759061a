import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

from agentic_rl.app.resume import find_start
from agentic_rl.app.saved_config import save_config
from agentic_rl.cli.main import main
from agentic_rl.config.load import load_job
from agentic_rl.errors import UserError
from tests.support.jobs import read_lines, write_job


@pytest.fixture
def job(tiny, tmp_path):
    config = {
        "model": {"path": str(tiny())},
        "serve": {"port": 0, "records_per_step": 4},
        "rollout": {"max_new_tokens": 6},
        "trainer": {"lr": 1e-3},
        "cluster": {"device": "cpu"},
        "run": {"dir": "run"},
    }
    (tmp_path / "params.yaml").write_text(yaml.safe_dump(config))
    return tmp_path / "params.yaml"


@contextmanager
def serving(job, *overrides):
    command = [sys.executable, "-m", "agentic_rl", "serve", "--config-path", job, *overrides]
    environment = os.environ | {"AGENTIC_RL_API_KEY": "key"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            url = next(m[0] for line in process.stdout if (m := re.search(r"http://\S+", line)))
            yield process, openai.OpenAI(base_url=url, api_key="key", max_retries=0)
        finally:
            process.kill()


def complete(client, number=0, **options):
    messages = [{"role": "user", "content": f"what is {number}?"}]
    return client.chat.completions.create(model="m", messages=messages, **options).id


def rate(client, id, **feedback):
    return client.post("/feedback", body={"id": id, **feedback}, cast_to=object)


def logprob(folder, episodes):
    model, total = AutoModelForCausalLM.from_pretrained(folder), 0
    for turn in (episode["turns"][0] for episode in episodes):
        ids, start = (
            torch.tensor(turn["context_ids"] + turn["sampled_ids"]),
            len(turn["context_ids"]),
        )
        logprobs = model(ids[None]).logits[0, start - 1 : -1].log_softmax(-1)
        total += logprobs.gather(1, ids[start:, None]).sum().item()
    return total


@pytest.mark.slow
def test_acknowledged_rejections_survive_a_kill_and_teach(job, tiny, tmp_path):
    with serving(job) as (_, client):
        ids = [complete(client, number) for number in range(4)]
        for id in ids[:3]:
            assert rate(client, id, accepted=False)["reward"] == -1
        for feedback, error in [
            ({"id": "other", "accepted": True}, openai.NotFoundError),
            ({"id": ids[0], "accepted": True}, openai.ConflictError),
            ({"id": ids[3], "accepted": "no"}, openai.BadRequestError),
        ]:
            with pytest.raises(error):
                rate(client, **feedback)
        with pytest.raises(openai.AuthenticationError):
            complete(client.with_options(api_key="other"))
    with serving(job, "run.steps=1") as (process, client):
        rate(client, ids[3], accepted=False)
        assert process.wait(120) == 0
    episodes = read_lines(tmp_path / "run/episodes/step_000001.jsonl")
    assert [episode["task"]["id"] for episode in episodes] == ids
    assert logprob(tmp_path / "run/export", episodes) < logprob(tiny(), episodes) - 1


@pytest.mark.slow
def test_no_request_is_dropped_while_weights_are_swapped(job, tmp_path):
    metrics = tmp_path / "run/metrics.jsonl"

    def call_until_trained(number):
        while not metrics.exists() or len(read_lines(metrics)) < 5:
            id = complete(client, number)
            if not number:  # the others only keep requests under way
                rate(client, id, reward=0.5)
                time.sleep(0.2)

    with serving(job) as (process, client), ThreadPoolExecutor(4) as callers:
        list(callers.map(call_until_trained, range(4)))
        process.terminate()
        assert process.wait(120) == 75
    rows = read_lines(metrics)
    assert max(row.get("logprob_gap/max", 0) for row in rows) < 1e-3
    assert any("logprob_gap/max" in row for row in rows[1:])
    assert (tmp_path / f"run/checkpoints/step_{len(rows):06d}").is_dir()


@pytest.mark.slow
def test_no_callers_settings_stop_a_bfloat16_server(job, tmp_path):
    extremes = [{"temperature": t} for t in (0, 1e-30, 0.01, 0.1, 1e308)]
    extremes += [{"temperature": 0.01, "frequency_penalty": 2, "presence_penalty": -2}]
    with serving(job, "model.dtype=bfloat16", f"run.steps={len(extremes)}") as (process, client):
        ids = [complete(client, n, max_tokens=40, **each) for each in extremes for n in range(4)]
        for id in ids:
            rate(client, id, accepted=True)
        assert process.wait(120) == 0
    for row in read_lines(tmp_path / "run/metrics.jsonl"):
        assert row["tokens/trained"] > 0 == row["episodes/untrained"]


def test_it_needs_a_key(job, monkeypatch, capsys):
    monkeypatch.delenv("AGENTIC_RL_API_KEY", raising=False)
    assert main(["serve", "--config-path", str(job)]) == 1
    assert "AGENTIC_RL_API_KEY" in capsys.readouterr().err


def test_another_models_feedback_is_refused_even_before_a_checkpoint(job, tiny):
    config = load_job(job, [], usual={"agent.path": "", "data.train": ""}).config
    save_config(config)
    (config.run.dir / "feedback.db").touch()
    with pytest.raises(UserError, match=r"model\.path is"):
        find_start(config.with_values({"model.path": str(tiny(seed=1))}), [])


@pytest.mark.slow
def test_a_library_is_learned_against_a_served_model(job, tmp_path, monkeypatch):
    (folder := tmp_path / "pupil").mkdir()
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    sections = {"algorithm": {"name": "training_free_grpo"}, "rollout": {"backend": "remote"}}
    pupil = write_job(folder, "policy", library={"max_new_tokens": 4, "retries": 0}, **sections)
    with serving(job) as (_, client):
        model = [f"model.base_url={client.base_url}", "model.api_key_env=OPENAI_API_KEY"]
        assert main(["--config-path", str(pupil), *model]) == 0
    row = read_lines(folder / "run/metrics.jsonl")[-1]
    assert (row["step"], row["episodes/failed"], row["library/tokens"] > 0) == (2, 0, True)
