import math

import pytest
import torch

from agentic_rl.core.episode import OVERFLOW
from agentic_rl.core.gap import gap_metrics
from agentic_rl.errors import UserError
from agentic_rl.loop.config import GuardsConfig
from agentic_rl.loop.guards import BeforeUpdateError, Guards
from tests.support.episodes import episode, failed


def test_half_may_fail_and_each_cause_is_shown_once(warnings):
    guards = Guards(GuardsConfig(), torch.bfloat16)
    guards.check_failures([episode(), failed("A")], "step 1")
    guards.check_failures([episode(), episode(), failed("A"), failed("B")], "step 2")
    assert [warning.splitlines()[-1] for warning in warnings] == [
        f"details of the {c}" for c in "AB"
    ]
    with pytest.raises(UserError, match=r"(?s)2 of 3 episodes failed in step 3.*details of the A"):
        guards.check_failures([episode(), failed("A"), failed("B")], "step 3")


def test_an_overflow_is_the_models_doing_and_stops_nothing(warnings):
    Guards(GuardsConfig(), torch.bfloat16).check_failures([failed(OVERFLOW)], "step 1")
    assert warnings == []


def test_a_gap_stops_the_run_and_only_weights_that_give_numbers_may_be_saved():
    guards = Guards(GuardsConfig(), torch.bfloat16)
    guards.check_before_update(gap_metrics(torch.full([500], 0.099)), 1)
    guards.check_before_update(gap_metrics(torch.full([2], 0.2)), 1)
    with pytest.raises(BeforeUpdateError, match="in step 2, sampler and trainer"):
        guards.check_before_update(gap_metrics(torch.full([64], 0.11)), 2)
    with pytest.raises(UserError, match="not finite") as raised:
        guards.check_before_update(gap_metrics(torch.full([2], math.nan)), 2)
    assert not isinstance(raised.value, BeforeUpdateError)


def skip(guards, step, role="policy"):
    guards.count_skips({f"{role}/skipped_updates": 8}, step)
    guards.check_skips()


def test_skips_are_bounded_by_steps_within_a_window_even_across_a_resume():
    guards, resumed = (Guards(GuardsConfig(max_skipped_steps=2)) for _ in range(2))
    for step in range(1, 1000, 50):
        skip(guards, step)
    resumed.resume_skips(guards.skipped_steps)
    with pytest.raises(UserError, match="since step 901, 3 steps have skipped"):
        skip(resumed, 953, "critic")
    guards.resume_skips(resumed.skipped_steps)
    skip(guards, 954)
    assert guards.skipped_steps == [954]


def test_a_first_step_with_nothing_to_train_stops_any_run_but_a_server(warnings):
    metrics = {"episodes/total": 4, "episodes/failed": 1, "episodes/untrained": 3}
    Guards(GuardsConfig(), torch.bfloat16, is_served=True).check_trainable(metrics, 1)
    Guards(GuardsConfig(), torch.bfloat16).check_trainable(metrics, 2)
    assert len(warnings) == 2
    with pytest.raises(UserError, match="all the episodes of step 1"):
        Guards(GuardsConfig(), torch.bfloat16).check_trainable(metrics, 1)


@pytest.mark.parametrize(
    ("change", "steps", "warning"),
    [
        ({"tokens/trained": 0}, 5, "nothing is being learned"),
        ({"episodes/truncated": 3}, 1, "cut off"),
        ({"agent/malformed_calls": 1.1}, 1, "malformed"),
        ({"tokens/unchecked": 1}, 1, "cannot be checked"),
    ],
)
def test_signs_of_a_wasted_run_draw_one_warning(change, steps, warning, warnings):
    healthy = {
        "tokens/trained": 9,
        "tokens/unchecked": 0,
        "episodes/truncated": 2,
        "episodes/total": 4,
        "agent/tool_calls": 2,
        "agent/malformed_calls": 1,
    }
    guards = Guards(GuardsConfig(), torch.bfloat16)
    for metrics in [healthy | change] * (steps - 1) + [healthy]:
        guards.check_health(metrics)
    assert warnings == []
    for _ in range(steps + 1):
        guards.check_health(healthy | change)
    assert [warning in message for message in warnings] == [True]


def test_tokens_from_weights_older_than_the_bound_stop_the_run():
    guards = Guards(GuardsConfig(), torch.bfloat16)
    guards.check_staleness({"episodes/staleness": 1}, bound=1)
    with pytest.raises(UserError, match="missed an update"):
        guards.check_staleness({"episodes/staleness": 1}, bound=0)
