import pytest

from agentic_rl.samplers.speed import DecodeSpeed, TimedReply


def batch(size, start_s):
    """Each reply has 100 tokens of context on average."""
    return [TimedReply(start_s, start_s + 10 * (0.5 + 0.25 * size), 95, 10)] * size


@pytest.mark.parametrize(
    ("engines", "speed"),
    [
        ([batch(1, 0) + batch(4, 50), batch(9, 3), []], (0.5, 0.0025)),
        ([batch(2, 0), batch(2, 7)], (0, 0.005)),
        ([[]], (0, 0)),
    ],
)
def test_a_pass_is_told_from_its_load_only_if_loads_differ(engines, speed):
    assert DecodeSpeed.fitted(engines) == pytest.approx(speed)
