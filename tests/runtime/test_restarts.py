import pytest

from agentic_rl.errors import ProcessDiedError, UserError
from agentic_rl.runtime.restarts import Restarts

DEATH = ProcessDiedError("trainer", "killed")


def test_only_a_new_step_renews_the_allowance():
    restarts = Restarts(2)
    for step in (3, 3, 4, 2):  # a restart runs the steps after its checkpoint again
        restarts.reached(step)
        restarts.allow(DEATH, "", of="cluster")
    restarts.allow(DEATH, "", of="another")
    with pytest.raises(UserError, match=r"a trainer process died \(killed\), and run.max_restarts"):
        restarts.allow(DEATH, "", of="cluster")


def test_a_run_that_is_stopping_restarts_nothing():
    restarts = Restarts(2)
    restarts.forbid()
    with pytest.raises(UserError, match="stopping"):
        restarts.allow(DEATH, "", of="cluster")
