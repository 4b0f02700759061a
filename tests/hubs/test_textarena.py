import random

import pytest

from agentic_rl.errors import UserError
from tests.support.hubs import both_sets, hub, play, said_to

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _library(needs_hub):
    needs_hub("textarena")


def hidden_number(task):
    return random.Random(task["seed"]).randint(1, 20)


def test_held_out_games_differ_in_what_they_hide_and_not_only_in_their_seeds():
    train, held_out = both_sets(hub("textarena", "GuessTheNumber-v0", train_tasks=99, eval_tasks=8))
    numbers = set(map(hidden_number, held_out))
    assert len(numbers) == 8
    assert set(map(hidden_number, train)) == set(range(1, 21)) - numbers


def test_a_game_is_won_lost_or_forfeited():
    task, config = {"seed": 1}, hub("textarena", "GuessTheNumber-v0", max_turns=3)
    assert hidden_number(task) == 5
    won, lost, unfinished = play(
        config, (task, ["[9]", "5"]), (task, "<think>[5]</think>no"), (task, ["[1]", "[2]", "[3]"])
    )
    assert [won.reward, lost.reward, unfinished.reward] == [1, 0, 1 - 2 / 19]
    assert said_to(won)[1:] == ["The target number is lower."]
    assert (lost.metrics["invalid_move"], unfinished.metrics["unfinished"]) == (1, 1)


def test_games_at_once_draw_what_each_would_alone():
    config, moves = hub("textarena", "2048-v0", max_turns=6), ["[left]", "[up]", "[right]"]
    first, other, again = play(config, *(({"seed": seed}, moves) for seed in (1, 2, 1)))
    assert len(said_to(first)) == 6
    assert said_to(first) == said_to(again) != said_to(other)


def test_a_games_faulty_echo_is_dropped_and_its_faulty_reward_is_a_failure():
    [played] = play(hub("textarena", "Countdown-v0"), ({"seed": 1}, "no"))
    assert len(played.turns) == 2
    assert "reward is no number" in played.failure.detail


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("GuessTheNumber", "the nearest: GuessTheNumber-v0"),
        ("TicTacToe-v0", "only games for one player"),
    ],
)
def test_a_game_that_cannot_be_used_is_explained(env, message):
    with pytest.raises(UserError, match=message):
        both_sets(hub("textarena", env))
