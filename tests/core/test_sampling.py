import pytest

from agentic_rl.core.sampling import SamplingSettings


@pytest.mark.parametrize(
    ("name", "greedy", "sampled"),
    [("temperature", 0, 0.01), ("top_k", 1, 2), ("top_p", 0.001, 0.1), ("min_p", 1, 0.9)],
)
def test_every_way_to_ask_for_the_likeliest_token_is_greedy(name, greedy, sampled):
    found = [SamplingSettings(1, **{name: value}).is_greedy for value in (greedy, sampled)]
    assert found == [True, False]
