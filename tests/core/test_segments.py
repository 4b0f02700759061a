import math

import numpy as np
import pytest
import torch

from agentic_rl.core.segments import Limits, Segments
from tests.support import forests


def blocks_of(call):
    sides = (np.split(side.tokens, side.offsets[1:-1].tolist()) for side in call[:2])
    return [(queries.tolist(), keys.tolist()) for queries, keys in zip(*sides, strict=True)]


@pytest.mark.parametrize("limits", [Limits(1), Limits(3, tokens=20), Limits(99, padding=1)])
def test_calls_cover_each_visible_score_once(limits):
    for seed in range(40):
        forest = forests.random_forest(seed, most_segments=40)
        visible = forests.visible_keys(*forest).numpy()
        counts = np.zeros(visible.shape, int)
        for call in Segments.of_forest(*forest).calls(limits):
            assert len(call.queries.lengths) <= limits.blocks
            for side in call[:2]:
                assert torch.arange(len(counts))[side.index].tolist() == side.tokens.tolist()
            for queries, keys in blocks_of(call):
                counts[np.ix_(queries, keys)] += (
                    np.tri(len(keys), dtype=int) if call.is_causal else 1
                )
        assert np.array_equal(counts, visible)


def test_rounds_are_few_and_repeat_no_token():
    shapes = [forests.random_forest(seed, most_segments=300) for seed in range(20)]
    shapes += [forests.trunk_first(200, 3, 2), forests.trunk_last(200, 3, 2)]
    shapes.append(([2**n + 1 for n in range(14)], [2**n - 1 for n in range(14)]))
    for lengths, starts in shapes:
        rounds = Segments.of_forest(lengths, starts).rounds
        assert len(rounds) - 1 <= math.log2(len(lengths)) + 2
        for side in (side for whole in rounds for side in whole[:2]):
            assert len(np.unique(side.tokens)) == len(side.tokens)


def test_a_prompt_is_read_once_and_in_place_although_some_replies_begin_alike():
    _, prompt, *others = Segments.of_forest([105, 5, 5, 5, 5], [0, 103, 102, 101, 100]).rounds
    assert (prompt.queries.index, prompt.keys.index) == (slice(105, 125), slice(0, 100))
    assert min(whole.keys.tokens.min() for whole in others) == 100


def test_neighbours_in_a_cache_read_their_common_slots_once():
    paths = [np.array(path) for path in ([9, 4, 7, 1], [9, 4, 7, 2, 3], [9, 4, 8, 5], [6])]
    own, *inherited = Segments.of_cache([1, 2, 1, 1], paths).rounds
    assert blocks_of(own) == [([0], [1]), ([1, 2], [2, 3]), ([3], [5]), ([4], [6])]
    assert list(map(blocks_of, inherited)) == [
        [([0, 1, 2, 3], [9, 4])],
        [([0, 1, 2], [7]), ([3], [8])],
    ]


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        (Limits(3), [[6, 4, 1], [1, 1]]),
        (Limits(9, tokens=10), [[6, 4], [1, 1, 1]]),
        (Limits(9, tokens=5), [[6], [4, 1], [1, 1]]),
        (Limits(9, padding=1.5), [[6, 4, 1], [1, 1]]),
    ],
)
def test_a_round_is_split_to_fit_a_kernel(limits, expected):
    calls = Segments.of_forest([6, 4, 1, 1, 1], [0] * 5).calls(limits)
    assert [call.queries.lengths for call in calls] == expected


@pytest.mark.parametrize("starts", [[1, 0], [0, 4]])
def test_a_start_beyond_the_previous_path_is_refused(starts):
    with pytest.raises(ValueError, match="beyond the end"):
        Segments.of_forest([3, 2], starts)
