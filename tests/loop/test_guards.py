import math

import pytest

from agentic_rl.core.errors import UserError
from agentic_rl.loop.guards import Guards
from tests.support.episodes import episode, failed


def test_half_may_fail_and_each_cause_is_shown_once():
    warnings = []
    guards = Guards(0.5, 0.1, warnings.append)
    guards.check_failures([episode(), failed("A")], "step 1")
    guards.check_failures([episode(), episode(), failed("A"), failed("B")], "step 2")
    assert [warning.splitlines()[-1] for warning in warnings] == [
        f"details of the {c}" for c in "AB"
    ]
    with pytest.raises(UserError, match=r"(?s)2 of 3 episodes failed in step 3.*details of the A"):
        guards.check_failures([episode(), failed("A"), failed("B")], "step 3")


@pytest.mark.parametrize("gap", [0.11, math.nan])
def test_a_gap_between_sampler_and_trainer_stops_the_run(gap):
    guards = Guards(0.5, 0.1, print)
    guards.check_logprob_gap({"logprob_gap/mean": 0.1, "logprob_gap/tokens": 500}, "step 1")
    guards.check_logprob_gap({"logprob_gap/mean": 0.2, "logprob_gap/tokens": 2}, "step 1")
    with pytest.raises(UserError, match="in step 2, sampler and trainer"):
        guards.check_logprob_gap({"logprob_gap/mean": gap, "logprob_gap/tokens": 64}, "step 2")


@pytest.mark.parametrize(
    ("change", "steps", "warning"),
    [
        ({"tokens/trained": 0}, 5, "nothing is being learned"),
        ({"episodes/truncated": 3}, 1, "cut off"),
        ({"agent/malformed_calls": 1.1}, 1, "malformed"),
        ({"tokens/unchecked": 1}, 1, "cannot be checked"),
    ],
)
def test_signs_of_a_wasted_run_draw_one_warning(change, steps, warning):
    healthy = {
        "tokens/trained": 9,
        "tokens/unchecked": 0,
        "episodes/truncated": 2,
        "episodes/total": 4,
        "agent/tool_calls": 2,
        "agent/malformed_calls": 1,
    }
    warnings = []
    guards = Guards(0.5, 0.1, warnings.append)
    for metrics in [healthy | change] * (steps - 1) + [healthy]:
        guards.check_health(metrics)
    assert warnings == []
    for _ in range(steps + 1):
        guards.check_health(healthy | change)
    assert [warning in message for message in warnings] == [True]


def test_tokens_from_weights_older_than_the_bound_stop_the_run():
    guards = Guards(0.5, 1e-3, print)
    guards.check_staleness({"episodes/staleness": 1}, bound=1)
    with pytest.raises(UserError, match="missed an update"):
        guards.check_staleness({"episodes/staleness": 1}, bound=0)
