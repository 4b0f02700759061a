import math

from agentic_rl.core.parallelism import Parallelism
from agentic_rl.models.stages import layer_counts, layers_by_stage


def test_the_ends_get_fewer_layers():
    assert layer_counts(94, 8) == (11, *[12] * 6, 11)
    assert layer_counts(94, 16) == (5, *[6] * 14, 5)
    assert layer_counts(48, 4) == (12,) * 4


def test_no_split_has_a_shorter_longest_stage():
    for layers in range(2, 40):
        for runs in range(2, layers + 1):
            first, *between, last = counts = layer_counts(layers, runs)
            assert (sum(counts), min(counts)) == (layers, layers // runs)
            assert max(first + 1, *between, last + 1) == math.ceil((layers + 2) / runs)


def test_virtual_stages_take_turns():
    assert layers_by_stage(5, Parallelism(pipeline=2, virtual_pipeline=2)) == [[0, 2, 3], [1, 4]]
