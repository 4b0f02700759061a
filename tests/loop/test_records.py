import datetime
import math
from dataclasses import replace

import pytest

from agentic_rl.core.advantages import Advantages
from agentic_rl.loop.episode_json import from_json
from agentic_rl.loop.records import Records
from tests.support.episodes import episode, failed, turn
from tests.support.jobs import read_lines


def test_any_task_can_be_written(tmp_path):
    task = {"text": "中文 \ud83d", "day": datetime.date(2020, 1, 2)}
    Records(tmp_path).add_episodes(1, [replace(episode(), task=task), failed()])
    good, bad = read_lines(tmp_path / "episodes/step_000001.jsonl")
    assert good["task"] == {"text": "中文 \ud83d", "day": "2020-01-02"}
    assert (bad["status"], bad["reward"], bad["failure"]["cause"]) == ("failed", None, "ValueError")


def test_steps_that_will_be_run_again_are_forgotten_with_any_torn_line(tmp_path):
    records = Records(tmp_path)
    for step in (1, 2):
        records.add_metrics(step, {"a": 0.5})
        records.add_episodes(step, [episode()])
        records.add_advantages(step, Advantages.none())
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "a')
    records.forget_from(2)
    assert read_lines(tmp_path / "metrics.jsonl") == [{"step": 1, "a": 0.5}]
    assert [file.name for file in (tmp_path / "episodes").iterdir()] == ["step_000001.jsonl"]
    assert [file.name for file in (tmp_path / "advantages").iterdir()] == ["step_000001.npz"]


@pytest.mark.parametrize("text", ['"}\n\u2028中', "\ud83d"])
def test_a_line_holds_exactly_the_episode(text, tmp_path):
    first = turn([3, 2**40], [4, 5, 6], logprobs=[-1e-45, -0.1 - 0.2, -math.inf])
    odd = episode(replace(first, message={"content": text}), turn([], [7], parent=0))
    Records(tmp_path).add_episodes(1, [odd])
    assert list(map(from_json, read_lines(tmp_path / "episodes/step_000001.jsonl"))) == [odd]


@pytest.mark.parametrize("damaged", [bytes(20), b"\xff\xfe\n", b"[]\n", b'{"st\n', b"{}\n", b"3\n"])
def test_a_damaged_row_of_metrics_costs_only_itself(tmp_path, damaged):
    (tmp_path / "metrics.jsonl").write_bytes(b'{"step": 1}\n' + damaged + b'{"step": 3}\n')
    records = Records(tmp_path)
    assert records.steps_without_metrics(1, 4) == [2, 4]
    records.amend(4, {"a": 0.5})
    assert read_lines(tmp_path / "metrics.jsonl") == [
        {"step": 1},
        {"step": 3},
        {"step": 4, "a": 0.5},
    ]
