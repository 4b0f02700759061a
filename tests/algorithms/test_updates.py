import pytest

from agentic_rl.algorithms.updates import LrSchedule


@pytest.mark.parametrize(
    ("shape", "after_warmup"),
    [("constant", [10, 10, 10]), ("linear", [10, 7, 4]), ("cosine", [10, 7.75, 3.25])],
)
def test_by_hand(shape, after_warmup):
    schedule = LrSchedule(peak=10, total_steps=5, warmup_steps=2, shape=shape, floor=1)
    assert list(map(schedule.at, range(1, 6))) == pytest.approx([5, 10, *after_warmup])
