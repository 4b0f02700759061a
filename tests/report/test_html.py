import math
from dataclasses import replace

from agentic_rl.report import html, timelines
from agentic_rl.report.sample import Budget, spread
from tests.loop.timed_steps import run_steps
from tests.support.episodes import failed
from tests.support.reports import add_step, answer, start_run, tokenizer


def described(folder):
    return html.describe_runs([folder], only_steps=())[0]


def groups_of_two(count):
    return [answer(f"task {n}", "r", reward, n) for n in range(count) for reward in (0.0, 1.0)]


def test_a_sample_is_whole_groups_across_the_run_and_finds_a_rare_failure(tmp_path, monkeypatch):
    start_run(tmp_path)
    for step in range(1, 10):
        episodes = groups_of_two(4)
        if step == 2:
            episodes[-1] = replace(failed(), group=3)
        add_step(tmp_path, step, episodes, held_out=groups_of_two(4) if step in (1, 9) else ())
    whole = described(tmp_path)["training"]
    assert (len(whole["groups"]), whole["isSampled"]) == (36, False)

    monkeypatch.setattr(html, "_TRAINING", Budget(episodes=8, characters=10**9))
    monkeypatch.setattr(html, "_HELD_OUT", Budget(episodes=10**9, characters=1))
    run = described(tmp_path)
    shown = {
        kind: [(g["step"], *(e["line"] for e in g["episodes"])) for g in run[kind]["groups"]]
        for kind in ("training", "heldOut")
        if run[kind]["isSampled"]
    }
    assert shown == {
        "training": [(1, 1, 2), (2, 7, 8), (5, 1, 2), (9, 1, 2)],
        "heldOut": [(1, 1, 2), (9, 1, 2)],
    }


def test_a_growing_runs_sample_changes_by_few_steps():
    before, after = (set(spread(list(range(steps)), 200)) for steps in (3000, 3005))
    assert len(before - after) <= 2


def test_timelines_are_sampled_with_the_slowest_and_damage_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(timelines, "_MOST_STEPS", 2)
    monkeypatch.setattr(timelines, "_SLOWEST_STEPS", 1)
    file = run_steps(start_run(tmp_path), [1], steps=6) / "traces/timeline.jsonl"
    lines = file.read_text().splitlines(keepends=True)
    lines[1] = lines[1].replace('"seconds": 5.0', '"seconds": NaN')
    lines[3] = lines[3].replace('"seconds": 5.0', '"seconds": 99')
    file.write_text("".join(lines) + lines[0].partition("}")[0] + "}")
    [run] = html.describe_runs([tmp_path], only_steps=[3])
    assert [own["step"] for own in run["timelines"]["steps"]] == [1, 3, 4, 6]
    assert [problem.split(" could")[0] for problem in run["problems"]] == [
        "traces/timeline.jsonl, line 2,"
    ]


def test_damage_is_named_and_the_rest_is_shown(tmp_path):
    start_run(tmp_path)
    for step in (1, 2, 3):
        add_step(tmp_path, step, groups_of_two(1), trained={(0, 0): [1.0] * step})
    first, _, third = (metrics := tmp_path / "metrics.jsonl").read_text().splitlines()
    metrics.write_text(f'{first}\n[]\n{third}\n{{"step": 4, "rew')
    (cut := tmp_path / "episodes/step_000001.jsonl").write_bytes(cut.read_bytes()[:-20])
    (tmp_path / "advantages/step_000003.npz").write_bytes(b"PK\x03\x04")
    (tmp_path / "config.yaml").write_text("a: [")
    (tmp_path / "tokenizer.json").write_text("{")
    run = described(tmp_path)
    assert {problem.split(" could not")[0] for problem in run["problems"]} == {
        "config.yaml",
        "tokenizer.json",
        "metrics.jsonl, line 2,",
        "episodes/step_000001.jsonl, line 2,",
        "episodes/step_000002.jsonl, line 1,",  # it has one token, and two advantages
        "advantages/step_000003.npz",
    }
    assert run["curves"]["reward/mean"]["x"] == [1, 3]
    groups = run["training"]["groups"]
    assert [[e["line"] for e in group["episodes"]] for group in groups] == [[1], [2], [1, 2]]
    assert groups[0]["episodes"][0]["turns"][0]["text"] == "r"


def test_a_long_curve_keeps_its_spikes_and_gaps_and_a_cut_line_is_no_damage(tmp_path):
    start_run(tmp_path)
    for step in range(1, 4001):
        loss = math.nan if step == 3 else step
        add_step(tmp_path, step, metrics={"gap/max": step == 1, "loss": loss, "time/step": 1})
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 40')
    run = described(tmp_path)
    gap, loss = run["curves"]["gap/max"], run["curves"]["loss"]
    assert (loss["pooled"], loss["x"][:3], loss["y"][:3]) == (2, [2, 4, 6], [1.5, None, 5.5])
    assert (gap["y"][:2], run["totals"]["time/step"], run["problems"]) == ([1, 0], 4000, [])


def test_counts_are_whole_and_a_cause_is_zero_where_it_is_absent(tmp_path):
    add_step(tmp_path, 1, [answer("q", "r", 1.0, finish="length"), failed()])
    add_step(tmp_path, 2, [answer("q", "r", 1.0)], metrics={"episodes/total": 1_234_567})
    run = described(tmp_path)
    assert run["curves"]["episodes/failed/ValueError"]["y"] == [1, 0]
    assert run["curves"]["stop/ok"]["y"] == [0, 1]
    assert run["totals"]["episodes/total"] == 1_234_569


def test_an_older_run_uses_its_models_tokenizer_and_shows_no_password(tmp_path):
    tokenizer().save_pretrained(tmp_path / "model")
    model = {"path": str(tmp_path / "model"), "base_url": "https://me:secret@example.org/v1?key=k"}
    add_step(folder := start_run(tmp_path / "run", model=model), 1, groups_of_two(1))
    (folder / "tokenizer.json").unlink()
    run = described(folder)
    assert run["training"]["groups"][0]["episodes"][0]["turns"][0]["context"] == "task 0"
    assert run["config"]["model.base_url"] == "https://example.org"


def test_any_evaluation_can_be_asked_for_beside_the_first(tmp_path):
    start_run(tmp_path)
    for step in range(20):
        add_step(tmp_path, step, groups_of_two(1), held_out=[answer("q", "r", 1.0)])
    [run] = html.describe_runs([tmp_path], only_steps=[3])
    assert [group["step"] for group in run["heldOut"]["groups"]] == [0, 3]


def test_an_older_runs_held_out_reward_counts_its_failures(tmp_path):
    row = {"eval/reward": 1.0, "eval/episodes": 4, "eval/truncated": 0, "eval/failed": 1}
    add_step(start_run(tmp_path), 0, metrics=row)
    curves = described(tmp_path)["curves"]
    assert (curves["eval/reward"]["y"], curves["eval/graded_reward"]["y"]) == ([0.75], [1])
