import pytest

from agentic_rl.cluster.layout import DeviceRange, Layout
from agentic_rl.cluster.node_groups import NodeGroups, Offer
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.devices.selection import DEVICES
from agentic_rl.errors import UserError

LABELS = {"trainer": {"trains": "1"}, "sampler": {"samples": "1"}}
OFFERS = [
    Offer("both", "10.0.0.1", {"trains": "1", "samples": "1"}, 8),
    Offer("samples", "10.0.0.2", {"samples": "1"}, 4),
    Offer("trains", "10.0.0.3", {"trains": "1"}, 4),
]


def shares(trainer, sampler, labels=LABELS):
    ranges = {"trainer": trainer, "sampler": sampler}
    roles = {role: DeviceRange(Parallelism(data=len(r)), r.start) for role, r in ranges.items()}
    groups = NodeGroups(DEVICES["npu"], OFFERS, labels)
    return [(node.id, count) for node, count in groups.share_out(Layout(DEVICES["npu"], roles))]


def test_without_labels_the_emptiest_nodes_come_first():
    assert shares(range(4), range(4, 10), {}) == [("both", 8), ("samples", 2)]


def test_a_device_that_two_roles_share_has_the_labels_of_both():
    assert shares(range(12), range(4, 16)) == [("trains", 4), ("both", 8), ("samples", 4)]
    with pytest.raises(UserError, match=r"needs 12 NPU.*trains=1.* and samples=1.*, and 8 are"):
        shares(range(12), range(16))


def test_a_role_leaves_the_nodes_that_another_needs():
    assert shares(range(4), range(4, 16)) == [("trains", 4), ("both", 8), ("samples", 4)]


def test_a_roles_largest_nodes_come_first_so_that_its_ranks_keep_to_them():
    assert shares(range(12), range(12, 16)) == [("both", 8), ("trains", 4), ("samples", 4)]
