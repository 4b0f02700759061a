import itertools
import json

import pytest

from tests.support.jobs import REPOSITORY, read_lines, run, write_job
from tests.support.sdk_agents import SDKS
from tests.support.taught import save_shouting_model


@pytest.mark.slow
def test_every_sdk_trains_on_exact_tokens_with_and_without_streaming(tmp_path):
    job = write_job(
        tmp_path,
        save_shouting_model(tmp_path / "model"),
        (REPOSITORY / "tests/support/sdk_agents.py").read_text(),
        data={"eval": None},
        gateway={"enabled": True},
        algorithm={"entropy_coef": 0.001},  # so that every token is compared
        rollout={"tasks_per_step": 8, "max_new_tokens": 24},
        trainer={"lr": 1e-4},
    )
    ways = list(itertools.product(SDKS, [False, True]))
    rows = (json.dumps({"question": "hi?", "sdk": sdk, "stream": on}) + "\n" for sdk, on in ways)
    (tmp_path / "train.jsonl").write_text("".join(rows))

    run(job)

    for row in read_lines(tmp_path / "run/metrics.jsonl"):
        assert (row["episodes/failed"], row["logprob_gap/tokens"]) == (0, row["tokens/sampled"])
        assert row["logprob_gap/max"] < 1e-3
        assert row["policy/grad_norm"] > 0
    episodes = read_lines(tmp_path / "run/episodes/step_000002.jsonl")
    used_the_tool = [e["task"] for e in episodes if any(m["role"] == "tool" for m in e["messages"])]
    assert {(task["sdk"], task["stream"]) for task in used_the_tool} == set(ways)
