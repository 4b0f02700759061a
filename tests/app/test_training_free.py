import itertools
import json
import os
import random
import subprocess
import threading
import time
from collections import Counter
from unittest import mock

import pytest

from agentic_rl.cli.main import main
from tests.support.jobs import REPOSITORY, command, read_lines, write_job
from tests.support.pupil import TOPICS, Tally, lesson, pupil, stage_of, write_library_job
from tests.support.services import completion, service


@pytest.fixture(autouse=True)
def own_variables(no_backoff):
    kept = {k: v for k, v in os.environ.items() if not k.endswith(("_API_KEY", "_BASE_URL"))}
    with mock.patch.dict(os.environ, kept, clear=True):
        yield


def train(job, *words, status=0):
    assert main(["--config-path", str(job), *map(str, words)]) == status


def library(job, run="run"):
    return json.loads((job.parent / run / "export/experiences.json").read_text())


def outcome(job):
    rows = read_lines(job.with_name("run") / "metrics.jsonl")
    return library(job), [(row.get("reward/mean"), row.get("eval/reward")) for row in rows]


def test_the_library_gains_the_lessons_and_the_evaluation_improves(tmp_path, capsys):
    with service(pupil) as (url, heard):
        train(job := write_library_job(tmp_path, url))
        calls = len(heard)
        assert main(["eval", "--config-path", str(job), "--compare"]) == 0
    assert sorted(library(job).values()) == list(map(lesson, TOPICS))
    assert list(library(job)) == ["G0", "G1", "G2"]
    out, errors = capsys.readouterr()
    assert "Held-out reward: 0.000 before, 1.000 after" in out
    assert f"API use: {calls} calls, {10 * calls:,} prompt and {2 * calls} completion" in out
    assert "The library changes the reward by +1.000" in out
    assert (errors, len(heard)) == ("", calls)  # the run has paid for both evaluations
    without, with_it = read_lines(tmp_path / "run/evaluations/pupil_stats.jsonl")
    assert (without["experience_file"], without["avg_reward"]) == (None, 0)
    assert with_it["experience_file"] == str(tmp_path / "run/step_4/experiences.json")
    assert len(list((tmp_path / "run/step_0").iterdir())) == 5
    assert not any(b"sk-secret" in f.read_bytes() for f in tmp_path.glob("run/**/*.*"))


@pytest.mark.slow
def test_faults_in_30_percent_of_calls_leave_the_same_library(tmp_path):
    rng, faults = random.Random(0), Counter()

    def unreliable(body):
        kind = rng.choice(["429", "500", "stall", "body", "text"]) if rng.random() < 0.3 else None
        faults[kind] += 1
        if kind == "stall":
            time.sleep(1)
        if kind == "text" and stage_of(body) != "rollout":
            return completion(rng.choice(["", "<edits>DROP ALL</edits>", "<summary>It"]))
        return {
            None: pupil(body),
            "429": (429, {"error": {"message": "slow down"}}, {"Retry-After": 0.01}),
            "500": (500, "oops"),
        }.get(kind, (200, rng.choice(['{"choices": [', "<html>", {"choices": []}])))

    with service(pupil) as (url, _):
        train(clean := write_library_job(tmp_path / "clean", url))
    with service(unreliable) as (url, _):
        rough = write_library_job(tmp_path / "rough", url)
        train(rough, "api.timeout_s=0.5", "api.max_attempts=20", "library.retries=9")
    assert outcome(rough) == outcome(clean)
    assert len(faults) == 6


@pytest.mark.slow
def test_killed_at_each_stage_it_repeats_no_completed_call(tmp_path):
    with service(unbroken := Tally()) as (url, _):
        train(clean := write_library_job(tmp_path / "clean", url))
    answered, reached = Tally(), threading.Event()

    def answer(body):
        """One call at a time, so all that were answered before this one have arrived."""
        if stage and stage_of(body) == stage and answered.stages[stage] >= after:
            reached.set()
            process.wait()
            return 500, "too late"
        return answered(body)

    with service(answer) as (url, _):
        job = write_library_job(tmp_path / "killed", url)
        for stage, after in [("rollout", 23), ("summary", 2), ("critique", 1), ("update", 1)]:  # noqa: B007
            reached.clear()
            with subprocess.Popen(command(job, "api.max_concurrency=1")) as process:
                assert reached.wait(120)
                process.kill()
        stage = None
        train(job)
    assert answered.stages == unbroken.stages
    assert outcome(job) == outcome(clean)


@pytest.mark.parametrize(("size", "new_calls"), [(6, 2 * 2 * 2), (3, 0)])
def test_another_group_size_extends_or_trims_the_rollouts(size, new_calls, tmp_path):
    def broke_at_first(body):
        return (402, {}) if is_broke and stage_of(body) == "summary" else tally(body)

    with service(broke_at_first) as (url, _):
        job, tally, is_broke = write_library_job(tmp_path, url), Tally(), True
        train(job, "run.steps=1", "data.eval=null", status=1)
        tally, is_broke = Tally(), False
        train(job, "run.steps=1", "data.eval=null", f"rollout.group_size={size}")
    assert tally.stages["rollout"] == new_calls
    assert len(read_lines(tmp_path / "run/step_0/rollout.jsonl")) == 2 * size


def test_unusable_reviews_are_counted_and_leave_the_library_as_it_was(tmp_path, capsys):
    def rambling(body):
        return completion("<edits>DELETE G7</edits>") if stage_of(body) == "update" else pupil(body)

    (start := tmp_path / "experiences.json").write_text('{"old": "Be kind."}', "utf-16")
    with service(rambling) as (url, heard):
        train(job := write_library_job(tmp_path, url), "run.steps=1", f"library.start={start}")
    row = read_lines(tmp_path / "run/metrics.jsonl")[-1]
    assert (library(job), row["library/skipped"], row["library/retried"]) == (
        {"old": "Be kind."},
        1,
        3,
    )
    assert "the library has no G7" in capsys.readouterr().out
    assert "[old] Be kind." in heard[0][1]["messages"][0]["content"]


@pytest.mark.slow
def test_models_share_the_tasks_and_nothing_else(tmp_path, capsys):
    def answer(body):
        return pupil(body) if body["model"] == "bright" else completion("no idea")

    with service(answer) as (url, _):
        job = write_library_job(tmp_path, "http://127.0.0.1:1")
        job.with_name(".env").write_text(f"LAB_BASE_URL={url}\nLAB_MODEL=bright\nLAB_API_KEY=a")
        for name in ("lab", "lab:dull"):
            train(job, "--model", name)
        train(tmp_path / "run/lab/config.yaml")
        tasks = job.with_name("train.jsonl")
        tasks.write_text(tasks.read_text().replace("boats 1", "boats 7"))
        train(job, "--model", "lab:third", status=1)
    assert (len(library(job, "run/lab")), library(job, "run/lab_dull")) == (3, {})
    assert f"data.train: {tasks} no longer gives the tasks" in capsys.readouterr().err
    order = read_lines(tmp_path / "run/epoch_0/shuffled_data.jsonl")
    for name in ("lab", "lab_dull"):
        episodes = read_lines(tmp_path / "run" / name / "step_0/rollout.jsonl")
        assert [episode["task"] for episode in episodes[::4]] == order[:2]


def test_a_mended_grader_grades_the_saved_replies_again(tmp_path):
    with service(pupil) as (url, _):
        job = write_library_job(tmp_path, url)
        agent = (file := job.with_name("agent.py")).read_text()
        file.write_text(agent.replace("float(second", "1 / ('apples' in str(task)) * float(second"))
        train(job, status=1)
        file.write_text(agent.replace("float(second", "5 + float(second"))
        train(job, "run.steps=1")
    assert read_lines(tmp_path / "run/metrics.jsonl")[0]["eval/reward"] == 5


def test_a_local_model_with_no_trainer(tiny, tmp_path):
    job = write_job(
        tmp_path, tiny(), algorithm={"name": "training_free_grpo"}, trainer={"lr": 1e-6}
    )
    (start := tmp_path / "start.json").write_text('{"G0": "Write letters."}')
    words = [f"library.start={start}", "library.max_new_tokens=4", "library.retries=0"]
    assert main(["check", "--config-path", str(job), *words]) == 0
    train(job, *words)
    assert library(job) == {"G0": "Write letters."}
    assert read_lines(tmp_path / "run/metrics.jsonl")[-1]["library/skipped"] > 0
    first = read_lines(tmp_path / "run/episodes/step_000002.jsonl")[0]
    assert "[G0] Write letters." in first["messages"][0]["content"]


@pytest.mark.parametrize("mode", ["by_prompt", "by_agent"])
@pytest.mark.parametrize("domain", ["maths", "web"])
def test_the_examples(domain, mode, tmp_path, request):
    if (domain, mode) == ("maths", "by_agent"):
        request.getfixturevalue("needs_bubblewrap")
    (tasks := tmp_path / "tasks.jsonl").write_text('{"question": "6 x 7?", "answer": "42"}')
    example = REPOSITORY / "examples/training_free" / domain
    words = f"--model openai data.train={tasks} run.dir={tmp_path} agent.path={example}.py:{mode}"
    words += " run.steps=1 run.eval_every=10 rollout.tasks_per_step=1"
    with service(lambda _: completion("\\boxed{42}\nAnswer: 42")) as (url, heard):
        os.environ.update(OPENAI_BASE_URL=url, OPENAI_API_KEY="a", SERPER_API_KEY="b")
        assert main(["check", "--config-path", f"{example}.yaml", *words.split()]) == 0
        train(f"{example}.yaml", *words.split())
    assert read_lines(tmp_path / "openai/metrics.jsonl")[0]["reward/mean"] == 1
    assert ("tools" in heard[0][1]) == (mode == "by_agent")


@pytest.mark.parametrize(("stage", "status"), [("rollout", 503), ("summary", 400)])
@pytest.mark.slow
def test_an_outage_or_refused_reviews_stop_the_run_and_change_nothing(stage, status, tmp_path):
    def answer(body):
        return (
            (status, {})
            if stage_of(body) == broken and next(count) >= 3 * (status > 499)
            else pupil(body)
        )

    with service(answer) as (url, _):
        broken, count = None, itertools.count()
        train(clean := write_library_job(tmp_path / "clean", url))
        broken = stage
        train(job := write_library_job(tmp_path / "rough", url), "api.max_attempts=2", status=1)
        broken = None
        train(job)
    assert outcome(job) == outcome(clean)


def test_a_run_goes_on_from_an_edited_library(tmp_path, capsys):
    with service(pupil) as (url, _):
        train(job := write_library_job(tmp_path, url), "run.steps=1")
        (tmp_path / "run/step_1/experiences.json").write_text('{"G0": "Mine."}')
        train(job, "run.steps=2")
        train(job, "--model", "openai", f"model.base_url={url}", status=1)
    assert library(job)["G0"] == "Mine."
    assert "--model sets model.base_url" in capsys.readouterr().err


@pytest.mark.slow
def test_a_moved_run_reuses_its_episodes_and_takes_appended_tasks(tmp_path, capsys):
    def broke_at_first(body):
        return (402, {}) if is_broke and stage_of(body) == "summary" else pupil(body)

    with service(broke_at_first) as (url, _):
        job, is_broke = write_library_job(tmp_path / "old", url), False
        # With this seed, step 2 has a group with both rewards, and so needs summaries.
        job.write_text(job.read_text().replace("run:\n", "run:\n  seed: 1\n"))
        train(job, "run.steps=1")
        is_broke = True
        train(job, "run.steps=2", status=1)
        folder, is_broke = job.parent.rename(tmp_path / "new"), False
        (folder / "run/step_1/experiences.json").write_bytes(bytes(9))
        (folder / "run/epoch_0/shuffled_data.jsonl").write_bytes(bytes(9))
        train(job := folder / "params.yaml", "run.steps=2")
        assert "8 saved episodes were reused" in capsys.readouterr().out
        tasks = (file := folder / "train.jsonl").read_text()
        file.write_text(tasks + tasks.replace(" 0?", " 8?").replace(" 1?", " 9?"))
        (folder / "agent.py").write_text((folder / "agent.py").read_text() + "x = 1")
        train(job, "run.steps=6")
    assert " before, " not in capsys.readouterr().out
    met = [e["task"] for f in sorted(folder.glob("run/episodes/*")) for e in read_lines(f)[::4]]
    assert met == read_lines(folder / "run/epoch_0/appended_data.jsonl")
    assert sorted(map(str, met)) == sorted(map(str, read_lines(file)))
