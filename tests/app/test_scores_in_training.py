"""What a whole run trains and reports, when replies are greedy and episodes overflow or fail."""

import pytest

from agentic_rl.cli.main import main
from agentic_rl.core.advantages import Advantages
from tests.support.jobs import read_lines, write_job
from tests.support.without_ray import run_without_ray

pytestmark = pytest.mark.slow
AGENT = """
import itertools
numbers, seen = itertools.count(), set()
async def solve(task, chat):
    messages = [{"role": "user", "content": task["question"]}]
    if chat.evaluating:
        await chat.complete(messages)
        is_first = task["answer"] not in seen
        seen.add(task["answer"])
        if task["answer"] == "9" or is_first:
            raise ConnectionError
        return 1
    number = next(numbers) % 4
    for options in ({"temperature": 0}, {}, {"train": False}):
        reply = await chat.complete(messages, **options, max_new_tokens=3)
        messages += [reply.message, {"role": "user", "content": "more"}]
    if number == 0:
        reply = await chat.complete([{"role": "user", "content": "x" * 999}])
        return float(reply.text)
    return number
"""


def train(tiny, folder, agent, status=0):
    rollout = {"tasks_per_step": 1, "max_new_tokens": "auto", "max_context_tokens": 160}
    job = write_job(folder, tiny(), agent, rollout=rollout, run={"steps": 1})
    assert main(["--config-path", str(job)]) == status
    return folder / "run"


def test_overflows_are_graded_failures_are_misses_and_only_samples_are_trained(
    tiny, tmp_path, monkeypatch, capsys
):
    run_without_ray(monkeypatch)
    run = train(tiny, tmp_path, AGENT)
    episodes = read_lines(run / "episodes/step_000001.jsonl")
    assert [(e["reward"], "overflowed" in e) for e in episodes] == [(1, 1), (1, 0), (2, 0), (3, 0)]
    advantages = Advantages.load(run / "advantages/step_000001.npz")
    assert [list(advantages.of_episode(n)) for n in range(4)] == [[1]] * 4
    assert advantages.of_episode(0)[1].max() < 0
    for row in read_lines(run / "metrics.jsonl"):
        assert (row["eval/reward"], row["eval/graded_reward"], row["eval/failed"]) == (2 / 3, 1, 1)
    held_out = read_lines(run / "eval/step_000000.jsonl")[0]
    assert held_out["turns"][0]["settings"]["max_new_tokens"] == 80
    output = capsys.readouterr().out
    assert "eval 0.667  (1 failed, counted as misses)" in output
    assert "overflowed 1" in output
    assert "0.667 (1 of 3 failed, counted as misses) after" in output


def test_a_run_whose_replies_are_all_greedy_is_refused(tiny, tmp_path, monkeypatch, capsys):
    run_without_ray(monkeypatch)
    train(tiny, tmp_path, AGENT.replace(", {}, ", ", "), status=1)
    assert "no reply to train" in capsys.readouterr().err
