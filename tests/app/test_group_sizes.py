import pytest

from agentic_rl.app.layout import fit_layout
from agentic_rl.cluster.node_groups import NodeGroups, Offer, OfferedDevices
from agentic_rl.devices.selection import DEVICES
from agentic_rl.errors import UserError
from agentic_rl.models.registry import read_architecture
from tests.support.jobs import make_config

# By the first letter of a node's name: its labels, and its free devices.
KINDS = {
    "a": ({"kind": "a3", "zone": "1"}, 4),
    "b": ({"kind": "a2", "zone": "1"}, 2),
    "c": ({"kind": "small", "zone": "2"}, 2),
    "d": ({"kind": "cpu"}, 0),
}
A, B, C, D, ZONE = {"kind": "a3"}, {"kind": "a2"}, {"kind": "small"}, {"kind": "cpu"}, {"zone": 1}
APART, HYBRID = {"placement": "disaggregated"}, {"placement": "hybrid"}
REWARD = {"reward_model": {"path": "r"}}


@pytest.fixture
def fit(tiny):
    """Returns the kind of node that has each of the devices of each role."""

    def fit(nodes, cluster=None, device="npu", **sections):
        config = make_config(cluster={"nodes": nodes} | (cluster or {}), **sections)
        offers = [Offer(name, name, *KINDS[name[0]]) for name in ("a1", "a2", "b1", "b2", "c", "d")]
        available = OfferedDevices(DEVICES[device], (4, 4, 2, 2, 2), offers)
        layout = fit_layout(config, read_architecture(tiny()), available)
        shares = NodeGroups(available.device, offers, config.cluster.nodes).share_out(layout)
        kinds = "".join(node.id[0] * count for node, count in shares)
        return " ".join("".join(kinds[d] for d in role.devices) for role in layout.roles.values())

    return fit


@pytest.mark.parametrize(
    ("nodes", "cluster", "sections", "expected"),
    [
        ({"agents": D}, {}, {}, "aaaaaaaabbbbcc aaaaaaaabbbbcc"),
        ({"trainer": B}, {}, {}, "bbbb bbbb"),
        ({"trainer": B, "sampler": A}, APART, {}, "bbbb aaaaaaaa"),
        ({"trainer": A, "sampler": A}, APART, {}, "aaaa aaaa"),
        ({"sampler": A}, APART, {}, "bbbbcc aaaaaaaa"),
        ({"trainer": B}, APART, {}, "bbbb aaaaaaaacc"),
        ({"trainer": ZONE, "sampler": A}, APART, {}, "bbbb aaaaaaaa"),
        ({"trainer": ZONE, "sampler": A}, APART, {"rollout": {"replicas": 6}}, "aabbbb aaaaaa"),
        ({"trainer": B, "sampler": A}, APART | {"devices": 6}, {}, "bb aaaa"),
        ({"trainer": B, "sampler": A, "reward_model": C}, APART, REWARD, "bbbb aaaaaaaa cc"),
        ({"trainer": B, "sampler": A}, APART, REWARD, "bbbb aaaaaaaa c"),
        ({"trainer": A, "sampler": ZONE}, HYBRID, {}, "aaaaaaaa aaaaaaaabbbb"),
        ({"trainer": A, "sampler": ZONE}, HYBRID, {"rollout": {"replicas": 6}}, "aaaaaaaa aabbbb"),
        ({"trainer": ZONE, "sampler": A}, HYBRID, {}, "bbbbaaaaa aaaaaaaa"),
        ({"trainer": B, "sampler": A}, HYBRID, {}, "bbbb aaaaaaaa"),
        ({"trainer": A, "sampler": A}, HYBRID, {}, "aaaaaa aaaaaaaa"),
        ({"reward_model": A}, {}, REWARD, "bbbbcc bbbbcc aaaaaaaa"),
        ({"trainer": B, "reward_model": B}, {}, REWARD, "bbbb bbbb bbbb"),
        ({"trainer": B, "agents": A}, APART, {"device": "cpu"}, "bbbb cc"),
    ],
)
def test_a_role_takes_all_the_devices_of_its_group(fit, nodes, cluster, sections, expected):
    assert fit(nodes, cluster, **sections) == expected


@pytest.mark.parametrize(
    ("nodes", "cluster", "sections", "problem"),
    [
        ({"agents": {"kind": "gpu"}}, {}, {}, "no node has kind=gpu (for the agents)."),
        ({"trainer": A, "sampler": B}, {}, {}, "and kind=a2 (for the sampler), though those roles"),
        ({"trainer": D}, APART, {}, "1 NPU(s) on nodes with kind=cpu (for the trainer), and 0"),
        ({"trainer": B}, {"devices": 6}, {}, "6 NPU(s) on nodes with kind=a2 (for the trainer)"),
        ({"sampler": C}, APART, {"rollout": {"replicas": 20}}, "20 NPU(s) on nodes with kind=sm"),
    ],
)
def test_a_group_that_will_not_do_is_refused_with_what_the_nodes_have(
    fit, nodes, cluster, sections, problem
):
    with pytest.raises(UserError) as refusal:
        fit(nodes, cluster, **sections)
    assert problem in str(refusal.value)
    assert "\n  b1, b2: kind=a2,zone=1; 2 free NPU(s) each\n" in str(refusal.value)


def test_a_replica_must_fit_the_nodes_of_its_own_group(fit):
    with pytest.raises(UserError, match="needs its 4 devices on one node"):
        fit({"trainer": C, "reward_model": B}, reward_model={"path": "r", "tensor_parallel": 4})
