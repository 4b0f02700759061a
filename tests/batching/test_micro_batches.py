import random

import torch
from hypothesis import given
from hypothesis import strategies as st

from agentic_rl.batching.rows import to_batch
from agentic_rl.batching.shares import deal
from agentic_rl.core.parallelism import Parallelism
from tests.support.episodes import episode, random_groups, turn

seeds = st.integers(0, 2**32)


def random_batch(seed):
    return to_batch([e for group in random_groups(random.Random(seed)) for e in group.episodes])


def contexts(forest):
    """For each token of the forest, the ids that it attends to."""
    segments = forest.segments
    paths = segments.key_index.split(segments.key_lengths)
    return [
        forest.tokens[path[: depth + 1]].tolist()
        for path, own in zip(paths, segments.query_lengths, strict=True)
        for depth in range(len(path) - own, len(path))
    ]


@given(seeds, st.integers(1, 400), st.sampled_from([None, 1, 16]))
def test_every_action_is_predicted_once_from_its_own_context(seed, budget, min_shared):
    batch = random_batch(seed)
    expected = [row.tokens[: at + 1].tolist() for row in batch.rows for at in row.actions]
    found = []
    for micro_batch in deal(batch, budget, min_shared, Parallelism(), 0):
        forest = micro_batch.forest
        seen = contexts(forest)
        assert forest.positions.tolist() == [len(context) - 1 for context in seen]
        assert len(forest.tokens) <= budget or len(forest.segments.query_lengths) == 1
        columns = torch.stack([micro_batch.column_index, forest.predictors, forest.targets], 1)
        found += [(column, [*seen[at], target]) for column, at, target in columns.tolist()]
    assert sorted(found) == list(enumerate(expected))


@given(seeds)
def test_no_token_is_computed_twice(seed):
    [micro_batch] = deal(random_batch(seed), 10**6, 1, Parallelism(), 0)
    seen = list(map(tuple, contexts(micro_batch.forest)))
    assert len(seen) == len(set(seen))


def test_cuts_fall_between_groups_when_they_can():
    rows = [turn([task] * 30, [member] * 11) for task in (3, 4) for member in range(4)]
    micro_batches = deal(to_batch(list(map(episode, rows))), 125, 1, Parallelism(), 0)
    assert [len(micro.forest.tokens) for micro in micro_batches] == [70, 70]
