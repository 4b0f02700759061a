import pickle

import numpy as np
import pytest

from agentic_rl.batching.in_runs import InRuns

TURNS = np.repeat([0.0, -0.0, np.nan, 2.5], 1000).astype(np.float32)
POSITIONS = np.concatenate([np.arange(700, 3000), np.arange(5, 2000)])


@pytest.mark.parametrize(
    ("array", "stride", "shrinks"),
    [
        (TURNS, 0, True),
        (TURNS[::2], 0, True),
        (POSITIONS, 1, True),
        (POSITIONS, 0, False),
        (TURNS.reshape(-1, 2), 0, False),
        (TURNS > 0, 0, False),
        (POSITIONS[:0], 1, False),
    ],
)
def test_an_array_arrives_bit_for_bit(array, stride, shrinks):
    received = pickle.loads(sent := pickle.dumps(InRuns(array, stride)))
    assert (received.dtype, received.shape) == (array.dtype, array.shape)
    assert received.tobytes() == array.tobytes()
    assert received.flags.writeable
    assert (len(sent) < array.nbytes / 10) == shrinks
