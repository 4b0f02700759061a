import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentic_rl.core.advantages import Advantages

VALUES = st.lists(st.sampled_from([0.0, -1.5, 2.0, math.nan]), min_size=1, max_size=5)


@given(st.dictionaries(st.tuples(st.integers(0, 2), st.integers(0, 2)), VALUES))
def test_every_token_gets_its_own_value_back(turns):
    tokens = [(*place, value) for place, values in turns.items() for value in values]
    advantages = Advantages.of_tokens(*np.array(tokens).reshape(-1, 3).T)
    found = {(e, t): values for e in range(3) for t, values in advantages.of_episode(e).items()}
    np.testing.assert_equal(found, {place: np.array(values) for place, values in turns.items()})


def test_a_turn_with_one_value_is_saved_as_one_and_a_later_format_is_refused(tmp_path):
    zeros, file = np.zeros(100_000, np.int64), tmp_path / "step.npz"
    Advantages.of_tokens(zeros, zeros, np.full(100_000, 0.5, np.float32)).save(file)
    assert file.stat().st_size < 2000
    assert Advantages.load(file).of_episode(0)[0].tolist() == [0.5] * 100_000
    np.savez(file, format_version=2)
    with pytest.raises(ValueError, match="format 2; upgrade"):
        Advantages.load(file)
