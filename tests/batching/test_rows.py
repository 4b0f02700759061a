import math
import random
from dataclasses import replace

import pytest

from agentic_rl.batching.rows import to_batch
from agentic_rl.core.prefix import PrefixTree
from agentic_rl.core.splicing import spliced
from tests.support.episodes import episode, rewritten_turns, turn
from tests.support.reference import prompt_of


def test_each_sampled_token_trains_once_in_the_context_that_produced_it():
    forked = episode(
        turn([1, 2], [3, 4], logprobs=[-0.1, -0.2]),
        turn([5], [6], parent=0, temperature=0.5, logprobs=[-0.3]),
        turn([7], [8], parent=0),
        turn([1, 9], [10], temperature=0, logprobs=[-0.4]),
    )
    batch = to_batch([forked, episode(turn([11], [12], logprobs=[-0.5]))])

    rows = [(row.tokens.tolist(), row.actions.tolist()) for row in batch.rows]
    assert rows == [
        ([1, 2, 3, 4, 5, 6], [2, 3, 5]),
        ([1, 2, 3, 4, 7, 8], [5]),
        ([1, 9, 10], [2]),
        ([11, 12], [1]),
    ]
    assert batch.columns.episode.tolist() == [0, 0, 0, 0, 0, 1]
    assert batch.columns.turn.tolist() == [0, 0, 1, 2, 3, 0]
    assert batch.columns.temperature.tolist() == [1, 1, 0.5, 1, 1, 1]
    expected = [-0.1, -0.2, -0.3, math.nan, -0.4, -0.5]
    assert batch.columns.sampler_logprobs.tolist() == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("distinct", [2, 300])
def test_turns_with_spans_train_after_their_whole_prompts(distinct):
    for seed in range(20):
        plain = rewritten_turns(random.Random(seed), distinct=distinct)
        rows = to_batch([episode(*spliced(plain))]).rows
        trained = [row.tokens[: at + 1].tolist() for row in rows for at in row.actions]
        expected = [
            prompt_of(plain, index) + each.sampled_ids[: n + 1]
            for index, each in enumerate(plain)
            for n in range(len(each.sampled_ids))
        ]
        assert sorted(trained) == sorted(expected)


def test_spans_are_right_after_a_turn_is_taken_out():
    ids = list(range(3, 203))
    turns = spliced(turn([*ids[: 100 + 20 * n], n], [4]) for n in range(4))
    rows = to_batch([episode(*turns[1:])]).rows
    assert [row.tokens.tolist() for row in rows] == [[*t.context_ids, 4] for t in turns[1:]]


@pytest.mark.parametrize("parent", [None, 0])
def test_a_prefix_that_rewritten_turns_share_is_read_once(parent, monkeypatch):
    history, read, extend = random.Random(0).choices(range(3, 300), k=5000), [], PrefixTree.extend
    start = 0 if parent is None else 101
    later = (turn(history[start:stop], [1], parent) for stop in range(200, 5001, 100))
    turns = spliced([turn(history[:100], history[100:101]), *later])
    monkeypatch.setattr(
        PrefixTree, "extend", lambda *given: read.append(len(given[2])) or extend(*given)
    )
    assert to_batch([episode(*turns)]).rows[-1].tokens.tolist() == [*history, 1]
    assert sum(read) < 5200


@pytest.mark.parametrize("seed", range(20))
def test_an_untrained_turn_is_only_context(seed):
    rng = random.Random(seed)
    turns = [replace(each, train=rng.random() < 0.5) for each in rewritten_turns(rng)]
    batch = to_batch([episode(*spliced(turns))])
    owners = iter(batch.columns.turn.tolist())
    found = [
        (next(owners), row.tokens[: at + 1].tolist()) for row in batch.rows for at in row.actions
    ]
    assert sorted(found) == sorted(
        (index, prompt_of(turns, index) + each.sampled_ids[: at + 1])
        for index, each in enumerate(turns)
        for at in range(len(each.sampled_ids) * each.train)
    )
    assert all(row.actions[-1] == len(row.tokens) - 1 for row in batch.rows)
