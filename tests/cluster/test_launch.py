import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from agentic_rl.cluster.actor import WorkerGroup
from agentic_rl.cluster.launch import ClusterMeters
from agentic_rl.errors import ProcessDiedError
from agentic_rl.loop.config import RunConfig


def dead(role):
    return WorkerGroup([Mock(call=AsyncMock(side_effect=ProcessDiedError(role, "killed")))])


def test_a_dead_sampler_is_left_to_be_replaced_but_a_dead_trainer_is_raised(tmp_path):
    supervisor = Mock(samplers=Mock(replicas=dead("sampler")))
    meters = ClusterMeters(dead("trainer"), supervisor, 4, RunConfig(dir=tmp_path))

    async def measure(phase):
        async with meters.during(phase, 1):
            pass

    asyncio.run(measure("rollout"))
    assert meters.read({"tokens/total": 200, "time/step": 2}) == {"speed/tokens_per_device_s": 25}
    with pytest.raises(ProcessDiedError, match="trainer"):
        asyncio.run(measure("train"))
