import asyncio
from unittest.mock import AsyncMock

from agentic_rl.cluster.actor import Team
from agentic_rl.cluster.sampler import Router
from agentic_rl.core.sampling import SampleRequest, SamplingSettings


def test_a_group_stays_on_one_replica_and_groups_are_spread_evenly():
    replicas = [AsyncMock() for _ in range(3)]
    for seed, group in enumerate([4, 5, 6, 7, 8, 9] * 2):
        request = SampleRequest([seed], SamplingSettings(1), seed, group)
        asyncio.run(Router(Team(replicas)).sample(request))
    served = [[call.args[-1].group for call in replica.call.call_args_list] for replica in replicas]
    assert served == [[6, 9, 6, 9], [4, 7, 4, 7], [5, 8, 5, 8]]
