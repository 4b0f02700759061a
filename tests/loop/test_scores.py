from itertools import combinations
from statistics import fmean

import pytest

from agentic_rl.core.episode import Episode, Failure, Group
from agentic_rl.loop.scores import paired_difference, pass_at_k, scores
from tests.support.episodes import turn


def group(*rewards):
    failure = Failure("timeout", "")
    return Group([Episode({}, 0, [], r, failure if r is None else None) for r in rewards])


@pytest.mark.parametrize("passed", range(7))
@pytest.mark.parametrize("k", [1, 2, 6])
def test_pass_at_k_is_the_mean_over_all_draws(passed, k):
    draws = combinations([True] * passed + [False] * (6 - passed), k)
    assert pass_at_k(6, passed, k) == pytest.approx(fmean(map(any, draws)))


def test_a_failure_is_a_miss_in_every_score():
    result = scores([group(1, None), group(0, 1), group(None, None)], pass_reward=1)
    assert (result["reward"]["mean"], result["failed"]) == (pytest.approx(1 / 3), {"timeout": 3})
    assert result["graded_reward"] == 0.75
    assert [v["mean"] for v in result["pass_at"].values()] == pytest.approx([1 / 3, 2 / 3])
    assert scores([group(-2), group(None), group(1)], 1)["reward"]["mean"] == -1
    lost = scores([group(None)], pass_reward=0)
    assert (lost["reward"]["mean"], lost["pass_at"]["1"]["mean"]) == (0, 0)


def test_failing_where_it_did_badly_is_no_gain():
    assert paired_difference([group(-1), group(1)], [group(None), group(1)])["mean"] == 0
    assert paired_difference([group(1), group(1)], [group(None), group(1)])["mean"] == -0.5


def test_the_intervals():
    wilson = scores([group(1)] * 81 + [group(0)] * 182, 1)["pass_at"]["1"]  # Newcombe, 1998
    assert (wilson["low"], wilson["high"]) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    mean = scores([group(-1), group(3)] * 200, 1)["reward"]  # its standard error is 0.1
    assert (mean["low"], mean["high"]) == pytest.approx((0.804, 1.196), abs=0.02)


def graded(rewards):
    return [Group([Episode({}, 0, [], float(reward))]) for reward in rewards]


def test_a_paired_difference_by_hand():
    """Agresti and Min's interval for 6 gains and 1 loss in 20 pairs."""
    before, after = [0] * 6 + [1] * 14, [1] * 6 + [0] + [1] * 13
    reach = 1.959964 * (8 - 5**2 / 22) ** 0.5 / 22
    expected = {"mean": 0.25, "low": 5 / 22 - reach, "high": 5 / 22 + reach, "tasks": 20}
    assert paired_difference(graded(before), graded(after)) == pytest.approx(expected)
    assert paired_difference(graded([0, 0]), graded([1, 1]))["low"] < 0


def asked(task, reward, question="Why?"):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": reward}]
    return Group([Episode(task, 0, [], float(reward), messages=messages)])


@pytest.mark.parametrize(
    "numbering", [lambda n: {}, lambda n: {"id": n}, lambda n: {"extra_info": {"index": n}}]
)
def test_repeated_rows_do_not_narrow_an_interval(numbering):
    def rows(copies, every):
        numbers = enumerate(list(range(30)) * copies)
        return [asked({"q": q} | numbering(n), q % every == 0) for n, q in numbers]

    once, repeated = scores(rows(1, 3), 1), scores(rows(32, 3), 1)
    assert (repeated["tasks"], repeated["episodes"]) == (30, 960)
    assert repeated["reward"] == once["reward"]
    assert repeated["pass_at"]["1"] == repeated["pass_at"]["32"] == once["pass_at"]["1"]
    assert paired_difference(rows(32, 3), rows(32, 2)) == paired_difference(rows(1, 3), rows(1, 2))


def test_which_rows_are_one_task():
    def tasks(*groups):
        return scores(list(groups), 1)["tasks"]

    assert tasks(asked({"q": 1}, 0, "at noon"), asked({"q": 1}, 0, "at one")) == 1
    assert tasks(asked({"secret": 1}, 0), asked({"secret": 2}, 0)) == 2
    assert tasks(asked({"id": 1}, 0), asked({"id": 2}, 0), asked({"id": 2}, 0)) == 2
    assert tasks(*(asked({"id": n, "game": "maze"}, 0, f"Maze {n}") for n in range(2))) == 2


def test_repeats_that_failed_before_they_asked_anything_are_no_new_tasks():
    def lost(task):
        return Group([Episode(task, 0, [], failure=Failure("timeout", ""))])

    rows = [
        asked({"q": 1, "id": 0}, 1),
        *(lost({"q": q, "id": n}) for n, q in enumerate([1, 2, 2], 1)),
    ]
    result = scores(rows, 1)
    assert (result["tasks"], result["reward"]["mean"]) == (2, 0.25)


def test_an_example_in_the_prompt_does_not_make_two_tasks_one():
    def maze(id, question):
        texts = ["Maze 0", "left", question, "left"]
        roles = ["user", "assistant"] * 2
        messages = [{"role": r, "content": text} for r, text in zip(roles, texts, strict=True)]
        return Group(
            [Episode({"id": id, "game": "maze"}, 0, [turn([3], [4])], 1.0, messages=messages)]
        )

    assert scores([maze(1, "Maze 1"), maze(2, "Maze 2"), maze(3, "Maze 2")], 1)["tasks"] == 2


def test_rounding_changes_no_interval():
    nearly = 0.7 + 0.2 + 0.1
    expected = scores(graded([1] * 5), 1) | {"graded_reward": pytest.approx(1)}
    assert scores(graded([nearly] * 5), 1) == expected
    exact = paired_difference(graded([1] * 5), graded([1] * 5))
    assert paired_difference(graded([1] * 5), graded([nearly] * 5)) == pytest.approx(exact)
