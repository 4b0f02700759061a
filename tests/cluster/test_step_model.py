from dataclasses import replace

import numpy as np
import pytest

from agentic_rl.cluster.step_model import (
    Shape,
    StepEpisodes,
    Workload,
    step_seconds,
    with_other_times,
)
from agentic_rl.samplers.speed import DecodeSpeed

SPEED = DecodeSpeed(pass_s=1.0, context_s=0.0)
# Four groups of one, which end after 10, 20, 30 and 100 s and take 20 s each to train.
STEP = StepEpisodes(
    np.arange(4), np.array([100.0, 10, 20, 30]), np.ones((2, 4)), np.zeros(4), np.full(4, 20.0)
)


@pytest.mark.parametrize(
    ("shape", "seconds"),
    [
        (Shape(ranks=2, engines=2, own_engines=0), 100 + 3 + 40 + 5 + 3),
        (Shape(1, 1, 1), 100 + 80 + 5),
        (Shape(1, 1, 1, first_wait=1), 100 + 20 + 5),
        (Shape(1, 1, 1, first_wait=1, is_in_order=True), 100 + 80 + 5),
        (Shape(1, 2, 1, first_wait=1), 100 + 20 + 5 + 3),
        (Shape(1, 1, 1, max_staleness=2, first_wait=1), 80 + 5),
    ],
)
def test_a_step_by_hand(shape, seconds):
    assert step_seconds(Workload([STEP], SPEED, 5, 3), shape) == pytest.approx(seconds, rel=0.01)


def test_a_full_engine_slows_all_its_requests():
    step = STEP._replace(tokens=np.full(4, 10.0), train_s=np.zeros(4))
    workload = Workload([step], DecodeSpeed(1.0, 2.0), 0, 0)
    assert [step_seconds(workload, Shape(1, n, 0)) for n in (1, 2)] == pytest.approx([90, 50])
    with_room_for_two = replace(workload, cache_tokens=2)
    assert step_seconds(with_room_for_two, Shape(1, 1, 0)) == pytest.approx(100)


def test_time_that_sampling_does_not_explain_is_the_tools():
    found = with_other_times(STEP, SPEED, 2, np.array([100.0, 50, 15, 31]))
    assert found.other_s == pytest.approx([0, 40, 0, 1])
