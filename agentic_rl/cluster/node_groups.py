"""Which nodes each role may use, by Ray's labels, and which of them hold each device."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from agentic_rl.cluster.layout import REWARD_MODEL, AvailableDevices, Layout
from agentic_rl.devices.device import Device
from agentic_rl.errors import UserError

AGENTS = "agents"
Labels = Mapping[str, str]
RoleLabels = Mapping[Any, Labels]  # as in `cluster.nodes`
_NODE_ID_LABEL = "ray.io/node-id"
_ADDRESSES_SHOWN = 3


@dataclass(frozen=True, eq=False)
class Offer:
    """What a node of a joined cluster has."""

    id: str
    address: str
    labels: Labels
    free: int  # devices


@dataclass(frozen=True)
class OfferedDevices(AvailableDevices):
    offers: Sequence[Offer]  # the emptiest first


def count_free(nodes: Iterable[Offer]) -> int:
    return sum(node.free for node in nodes)


class NodeGroups:
    """A role's group is the nodes that have all its labels. Without labels, that is every node."""

    def __init__(self, device: Device, offers: Sequence[Offer], labels: RoleLabels) -> None:
        self._device, self._offers = device, offers
        roles = {"reward_model": REWARD_MODEL}
        self._labels = {roles.get(key, key): own for key, own in labels.items() if own}

    def has_labels(self, role: str) -> bool:
        return role in self._labels

    def of(self, *roles: str) -> list[Offer]:
        """The nodes that suit all these roles."""
        wanted = {pair for role in roles for pair in self._labels.get(role, {}).items()}
        if not (nodes := [node for node in self._offers if wanted <= node.labels.items()]):
            why = ", though those roles share devices; see cluster.placement" if roles[1:] else ""
            raise self._error(f"no node has {self._labels_of(roles)}{why}")
        return nodes

    def share_out(self, layout: Layout) -> list[tuple[Offer, int]]:
        """Returns the nodes in the order of the layout's devices, with how many each gives.

        A node comes twice if two roles that are not neighbours have some of its devices.
        """
        labelled = {role: own.devices for role, own in layout.roles.items() if role in self._labels}
        users = (
            tuple(role for role, own in labelled.items() if device in own)
            for device in range(layout.devices)
        )
        stretches = [(roles, len(list(same))) for roles, same in groupby(users)]
        waiting = {n: set(self.of(*roles)) for n, (roles, _) in enumerate(stretches)}
        agents = set(self.of(AGENTS))
        left = Counter({node: node.free for node in self._offers})
        taken: dict[int, Counter[Offer]] = {}
        while waiting:
            # The one with the least choice goes first, and leaves alone what others could use.
            number = min(waiting, key=lambda n: sum(map(left.__getitem__, waiting[n])))
            (roles, count), suitable = stretches[number], waiting.pop(number)
            rivals = Counter(node for group in (*waiting.values(), agents) for node in group)
            nodes = sorted(suitable, key=lambda node: (rivals[node], -left[node], node.id))
            taken[number] = Counter([node for node in nodes for _ in range(left[node])][:count])
            self.require(roles, count, taken[number].total())
            left -= taken[number]
        # Part of a node comes last, or it would shift the groups of ranks across the others.
        in_order = (node for n in sorted(taken) for node in _largest_first(taken[n]))
        return [(node, len(list(same))) for node, same in groupby(in_order)]

    def require(self, roles: Collection[str], needed: int, found: int) -> None:
        if found < needed:
            labels = self._labels_of(roles)
            raise self._error(
                f"the run needs {needed} {self._device.ray_resource}(s)"
                f"{f' on nodes with {labels}' if labels else ''}, and {found} are left for that"
            )

    def _labels_of(self, roles: Collection[str]) -> str:
        labelled = filter(self.has_labels, roles)
        return " and ".join(f"{_spelled(self._labels[role])} (for the {role})" for role in labelled)

    def _error(self, problem: str) -> UserError:
        """Nodes that are alike get one line, as there may be hundreds."""
        kinds: dict[tuple[str, int], list[str]] = {}
        for node in self._offers:
            own = {key: value for key, value in node.labels.items() if key != _NODE_ID_LABEL}
            kinds.setdefault((_spelled(own) or "no labels", node.free), []).append(node.address)
        lines = (
            f"\n  {_some(addresses)}: {labels}; {free} free {self._device.ray_resource}(s)"
            + " each" * (len(addresses) > 1)
            for (labels, free), addresses in sorted(kinds.items())
        )
        key = "cluster.nodes" if self._labels else "cluster.devices"
        return UserError(f"{key}: {problem}. The nodes are:{''.join(lines)}")


def _largest_first(counts: Counter[Offer]) -> list[Offer]:
    return [node for node, count in counts.most_common() for _ in range(count)]


def _spelled(labels: Labels) -> str:
    return ",".join(f"{key}={value}" for key, value in sorted(labels.items()))


def _some(addresses: list[str]) -> str:
    more = len(addresses) - _ADDRESSES_SHOWN
    return ", ".join(sorted(addresses)[:_ADDRESSES_SHOWN]) + f" and {more} more" * (more > 0)
