import math

import pytest

from agentic_rl.batching.rows import to_batch
from tests.support.episodes import episode, turn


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
