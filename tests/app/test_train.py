"""The whole path: the real command, Ray, the sampler and Megatron."""

import json
import re
from statistics import fmean

import pytest
import yaml
from transformers import AutoTokenizer

from tests.support import reference
from tests.support.jobs import AGENT, REPOSITORY, load_config, read_lines, run, write_job
from tests.support.trackers import tensorboard_points

pytestmark = pytest.mark.slow

STEPS = 16
SPY = """
import os, pathlib
pathlib.Path(__file__).with_name("home").write_text(os.environ["HOME"])
"""
HEAVY_TAILED = AGENT.replace(
    "    second =",
    "    import asyncio, random\n"
    "    await asyncio.sleep(min(2, 0.02 * random.Random(first.text).paretovariate(0.8)))\n"
    "    second =",
)
FAILS_IN_THE_LAST_EVALUATION = """
import itertools
evaluations = itertools.count()
async def solve(task, chat):
    if task["answer"] == "7" and next(evaluations):
        raise ConnectionError
    return await train(task, chat)
"""


@pytest.fixture(scope="module")
def config(tiny, tmp_path_factory):
    return write_job(
        tmp_path_factory.mktemp("job"),
        tiny("qwen3"),
        SPY + AGENT,
        algorithm={"kl_coef": 0.001, "entropy_coef": 0.001, "updates_per_batch": 2},
        rollout={"tasks_per_step": 4, "workers": 2},
        trainer={"warmup_steps": 2, "lr_schedule": "cosine"},
        run={"steps": STEPS, "eval_every": 6, "save_every": 3, "profile_step": 2},
        trackers={"use": "tensorboard"},
    )


@pytest.fixture(scope="module")
def finished(config):
    (home := config.with_name("users_home")).mkdir()
    log = str(config.with_name("network.log"))
    return run(config, NETWORK_LOG=log, HOME=str(home))


@pytest.fixture
def run_dir(config, finished):
    return config.with_name("run")


def test_the_model_learns_and_the_sampler_follows(run_dir):
    first, *steps = read_lines(run_dir / "metrics.jsonl")
    rewards = [step["reward/mean"] for step in steps]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.2
    assert [step["step"] for step in steps] == list(range(1, STEPS + 1))
    assert [row["step"] for row in (first, *steps) if "eval/reward" in row] == [0, 6, 12, 16]
    assert [step["policy/lr"] for step in steps[:3]] == [0.005, 0.01, 0.01]
    assert steps[-1]["policy/kl"] > steps[0]["policy/kl"] > 0  # the reference stays behind
    for step in steps:
        assert step["logprob_gap/max"] < 1e-4
        assert step["episodes/failed"] == 0
        phases = sum(step[f"time/{phase}"] for phase in ("rollout", "train", "sync", "record"))
        assert step["time/step"] == pytest.approx(phases)


def test_every_step_tells_its_speed(run_dir):
    for step in read_lines(run_dir / "metrics.jsonl")[1:]:
        episodes = read_lines(run_dir / f"episodes/step_{step['step']:06d}.jsonl")
        tokens = sum(len(t["context_ids"] + t["sampled_ids"]) for e in episodes for t in e["turns"])
        assert step["speed/tokens_per_device_s"] == pytest.approx(tokens / step["time/step"])
        assert step["tokens/sharing"] == step["tokens/in_rows"] / step["tokens/computed"] > 1
        assert 0 < step["time/trainer_busy"] < step["time/train"]
        assert step["time/sampler_busy"] > 0 < step["speed/mfu"]


@pytest.mark.parametrize(
    ("role", "operator"), [("sampler", "argmax"), ("trainer", "_fused_adamw_")]
)
def test_one_step_is_traced(run_dir, role, operator):
    [trace] = (run_dir / "traces").glob(f"{role}.*.json")
    assert f"aten::{operator}" in {
        e.get("name") for e in json.loads(trace.read_text())["traceEvents"]
    }


def test_a_tracker_gets_every_step(run_dir):
    rows = read_lines(run_dir / "metrics.jsonl")[1:]
    expected = [(row["step"], pytest.approx(row["reward/mean"])) for row in rows]
    assert tensorboard_points(run_dir / "trackers/tensorboard", "reward/mean") == expected


def test_the_console_gets_plain_lines_and_ends_with_the_result(finished, run_dir):
    *lines, before_after, report, where = finished.stdout.splitlines()
    scores = [r["eval/reward"] for r in read_lines(run_dir / "metrics.jsonl") if "eval/reward" in r]
    assert before_after == f"Held-out reward: {scores[0]:.3f} before, {scores[-1]:.3f} after"
    assert report == f"The report is {run_dir / 'report.html'}"
    assert where.endswith(str(run_dir / "export"))
    assert sum(line.startswith("step ") for line in lines) == STEPS + 1
    assert "\x1b" not in finished.stdout
    from_profiler = re.compile("profiler_(start|stop)|registerClient")
    assert [line for line in finished.stderr.splitlines() if not from_profiler.search(line)] == []


def test_the_export_is_the_model_that_was_evaluated_last(run_dir):
    assert_export_was_evaluated(run_dir, STEPS)


def assert_export_was_evaluated(run_dir, step):
    model = reference.load(run_dir / "export")
    assert AutoTokenizer.from_pretrained(run_dir / "export").chat_template
    for episode in read_lines(run_dir / f"eval/step_{step:06d}.jsonl"):
        turn = episode["turns"][0]
        expected, _ = reference.score(model, turn["context_ids"], turn["sampled_ids"], 1.0)
        assert turn["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


def test_the_run_directory(config, run_dir):
    episodes = read_lines(run_dir / "episodes/step_000002.jsonl")
    assert [episode["group"] for episode in episodes] == sorted([4, 5, 6, 7] * 4)
    assert [(t["parent"], t["version"]) for t in episodes[0]["turns"]] == [(None, 1), (0, 1)]
    assert episodes[0]["messages"][0]["content"] == episodes[0]["task"]["question"]
    kept = sorted(path.name for path in (run_dir / "checkpoints").iterdir())
    assert kept == ["step_000015", "step_000016"]
    resolved = load_config(config, ["rollout.backend=embedded"])
    assert load_config(run_dir / "config.yaml", []) == resolved
    assert "megatron-core" in yaml.safe_load((run_dir / "config.yaml").read_text())["versions"]


def test_ray_contacts_no_other_host_and_leaves_the_users_home_alone(config, finished):
    log = config.with_name("network.log").read_text()
    assert "dashboard.py" in log  # the process that would ask for cloud metadata was watched
    assert [line for line in log.splitlines() if line.startswith("outside")] == []
    assert config.with_name("home").read_text() == str(config.with_name("users_home"))
    assert not list(config.with_name("users_home").glob("*ray*"))


def test_experts_on_four_ranks_reach_the_sampler_and_the_export(tiny, tmp_path):
    layout = {"pipeline_parallel": 2, "expert_parallel": 2}
    run(write_job(tmp_path, tiny("qwen3-moe"), trainer=layout, run={"steps": 3}))
    for step in read_lines(tmp_path / "run/metrics.jsonl")[1:]:
        assert step["logprob_gap/max"] < 1e-4 < step["policy/grad_norm"]
    assert_export_was_evaluated(tmp_path / "run", step=3)


def test_with_heavy_tailed_episodes_the_lag_reaches_its_bound_and_no_more(tiny, tmp_path):
    cluster = {"placement": "disaggregated", "max_staleness": 2}
    config = write_job(tmp_path, tiny(), HEAVY_TAILED, cluster=cluster, run={"steps": 12})
    run(config, "data.eval=null", "run.steps=5")
    run(config, "data.eval=null")
    steps = read_lines(tmp_path / "run/metrics.jsonl")
    assert len(steps) == 12
    for step in steps:
        number = step["step"]
        episodes = read_lines(tmp_path / f"run/episodes/step_{number:06d}.jsonl")
        assert [e["group"] for e in episodes] == [2 * number - 2] * 4 + [2 * number - 1] * 4
        lag = number - 1 - min(turn["version"] for e in episodes for turn in e["turns"])
        assert lag == step["episodes/staleness"]
        assert step["logprob_gap/max"] < 1e-4
    assert max(step["episodes/staleness"] for step in steps) == 2
    assert any(abs(step["correction/weight"] - 1) > 0.01 for step in steps)


def test_ppo_continues_a_finished_run_with_its_critic(tiny, tmp_path):
    config = write_job(tmp_path, tiny(), algorithm={"name": "ppo"}, critic={"warmup_steps": 1})
    run(config)
    run(config, "run.steps=4")
    run(config, "run.steps=4", f"run.dir={tmp_path}/unbroken")
    continued, unbroken = (read_lines(tmp_path / d / "metrics.jsonl") for d in ("run", "unbroken"))
    assert ["policy/loss" in step for step in unbroken[1:]] == [False, True, True, True]
    for key in ("critic/loss", "policy/grad_norm", "reward/mean"):
        assert continued[-1][key] == pytest.approx(unbroken[-1][key], rel=1e-5)


def test_a_failing_agent_stops_the_run_with_its_own_traceback(tiny, tmp_path):
    agent = "async def solve(task, chat):\n    return task['qestion']\n"
    stderr = run(write_job(tmp_path, tiny(), agent), status=1).stderr
    assert "3 of 3 episodes failed in the evaluation at step 0" in stderr
    assert 'agent.py", line 2' in stderr
    assert "KeyError: 'qestion'" in stderr
    assert stderr.count("Traceback") == 1


def test_an_evaluation_that_stopped_the_run_is_made_up_for(tiny, tmp_path):
    agent = AGENT.replace("solve", "train") + FAILS_IN_THE_LAST_EVALUATION
    config = write_job(tmp_path, tiny(), agent, run={"save_every": 0}, data={"max_eval_tasks": 1})
    assert "failed in the evaluation at step 2" in run(config, status=1).stderr
    assert (tmp_path / "run/checkpoints/step_000002/state.json").exists()

    (tmp_path / "agent.py").write_text(AGENT)
    run(config)
    rows = read_lines(tmp_path / "run/metrics.jsonl")
    assert ["eval/reward" in row for row in rows] == [True, False, True]


def test_a_plugin_trains_on_the_samplers_logprobs(tiny, tmp_path):
    config = write_job(tmp_path, tiny("qwen2"))
    plugin = f"agent.path={REPOSITORY}/examples/gsm8k/plugin.py"
    run(config, plugin, "model.dtype=bfloat16", "rollout.workers=2")
    steps = read_lines(tmp_path / "run/metrics.jsonl")[1:]
    assert [(step["episodes/failed"], step["agent/steps"]) for step in steps] == [(0, 0)] * 2
    assert all(step["logprob_gap/mean"] < 0.1 for step in steps)


def test_the_gsm8k_config_trains_on_real_rows(tiny, gsm8k, tmp_path):
    run(
        REPOSITORY / "configs/gsm8k.yaml",
        *(f"model.path={tiny()}", f"run.dir={tmp_path}", "run.steps=1", "data.max_eval_tasks=2"),
        *(f"data.train={gsm8k}/train.jsonl", f"data.eval={gsm8k}/test.jsonl"),
        "rollout.max_new_tokens=8",
    )
    episodes = read_lines(tmp_path / "episodes/step_000001.jsonl")
    assert len(episodes) == 64
    assert all("####" in e["task"]["answer"] and e["reward"] in (0, 1) for e in episodes)
