import asyncio
import os
import signal
import sys
import venv

import psutil
import pytest

from agentic_rl.errors import UserError
from agentic_rl.hubs.registry import opened
from tests.support.hubs import both_sets, episode, hub

pytestmark = pytest.mark.slow
GAME, TASK = hub("textarena", "GuessTheNumber-v0"), {"seed": 1}


def test_a_missing_library_is_named_with_its_remedy(tmp_path):
    venv.create(tmp_path, symlinks=True)
    config = hub("reasoning_gym", "chain_sum", python=tmp_path / "bin/python")
    with pytest.raises(UserError, match=r"does not have reasoning_gym; .*\[reasoning-gym\]"):
        both_sets(config)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"python": "/nowhere/python"}, "hub.python: /nowhere/python cannot be run"),
        ({"python": "/bin/false"}, "/bin/false ended before"),
        ({"python": sys.executable, "pass_env": "NOT_SET"}, "the variable NOT_SET is not set"),
    ],
)
def test_a_program_that_cannot_start_is_explained(keys, message):
    with pytest.raises(UserError, match=message):
        both_sets(hub("textarena", "any", **keys))


def test_a_death_fails_its_episode_and_the_next_gets_a_new_process(needs_hub):
    needs_hub("textarena")

    async def run():
        async with opened(GAME) as environments:
            program = environments.train.program

            def kill(_):
                os.killpg(program._process.pid, signal.SIGKILL)
                program._process.wait()
                return "[1]"

            killed = await episode(environments, TASK, kill)
            return killed, await episode(environments, TASK, "[5]"), program._process.pid

    killed, later, last = asyncio.run(run())
    assert "process died" in killed.failure.detail
    assert later.reward == 1
    assert not psutil.pid_exists(last)
