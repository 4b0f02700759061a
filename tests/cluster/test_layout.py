import pytest

from agentic_rl.cluster.layout import DeviceRange, Layout
from agentic_rl.core.parallelism import Parallelism
from tests.support.local import CPU


@pytest.mark.parametrize(
    ("first", "devices", "sharing"),
    [(0, 4, [True, True]), (2, 6, [True, False]), (4, 8, [False] * 2)],
)
def test_a_replica_takes_turns_where_it_has_the_trainers_devices(first, devices, sharing):
    samplers = DeviceRange(Parallelism(tensor=2, data=2), first)
    layout = Layout(CPU, {"trainer": DeviceRange(Parallelism(data=4)), "sampler": samplers})
    assert (layout.devices, layout.takes_turns) == (devices, any(sharing))
    assert list(map(layout.shares, range(2))) == sharing
