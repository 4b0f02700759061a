import pytest

from agentic_rl.loop.records import Records
from agentic_rl.loop.streaming import Streaming
from tests.loop.timed_steps import run_steps
from tests.support.jobs import read_lines


def timelines(folder):
    return read_lines(folder / "traces/timeline.jsonl")


def test_in_a_colocated_step_each_part_waits_for_the_one_before(tmp_path):
    first, last = timelines(run_steps(tmp_path, [2, 10, 3], handover_s=0.5))
    assert {name: first["spans"][name] for name in ("sample", "handover", "learn", "sync")} == {
        "sample": [[0, 10]],
        "handover": [[10, 10.5]],
        "learn": [[10.5, 14.5]],
        "sync": [[14.5, 16.5]],
    }
    assert first["groups"] == {"count": 3, "finished": [[2, 1], [3, 2], [10, 3]]}
    assert first["later_groups"] == {"count": 0, "finished": []}
    assert (first["seconds"], last["seconds"], last["spans"]["save"]) == (
        16.5,
        19.5,
        [[16.5, 19.5]],
    )


def test_a_streamed_steps_sampling_ends_with_its_last_group_even_within_a_part(tmp_path):
    first, _ = timelines(run_steps(tmp_path, [2, 9, 10], group_s=3, streaming=Streaming(None)))
    assert first["spans"]["sample"] == [[0, 10]]
    assert first["spans"]["accumulate"] == [[2, 5], [9, 12], [12, 15]]
    assert first["spans"]["learn"] == [[15, 16]]


def test_with_staleness_later_steps_groups_finish_during_training(tmp_path):
    first, second, third = timelines(run_steps(tmp_path, [2, 9], staleness=1, steps=3))
    assert first["spans"]["sample"] == [[0, 9]]
    assert second["groups"]["finished"] == [[0, 1], [0, 2]]  # they were sampled beside the first's
    assert (second["seconds"], second["later_groups"]) == (5, {"count": 2, "finished": [[2, 1]]})
    assert third["spans"]["sample"] == [[0, 4]]


def test_its_size_does_not_grow_with_the_groups_and_its_totals_stay_exact(tmp_path):
    ends = [*range(1, 200), 500]
    [step] = timelines(run_steps(tmp_path, ends, group_s=0.5, streaming=Streaming(None), steps=1))
    assert max(map(len, [*step["spans"].values(), step["groups"]["finished"]])) == 32
    assert step["groups"]["finished"][-1] == [500, 200]
    assert step["totals"]["accumulate"] == pytest.approx(100)
    assert not [span for span in step["spans"]["accumulate"] if span[0] < 400 < span[1]]


def test_a_step_that_runs_again_loses_its_timeline(tmp_path):
    Records(run_steps(tmp_path, [1])).forget_from(2)
    assert [row["step"] for row in timelines(tmp_path)] == [1]
