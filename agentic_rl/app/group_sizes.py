"""The automatic sizes of roles that `cluster.nodes` gives their own groups of nodes."""

from agentic_rl.cluster.layout import REWARD_MODEL, SAMPLER, TRAINER, AvailableDevices, Layout
from agentic_rl.cluster.node_groups import AGENTS, NodeGroups, Offer, OfferedDevices, count_free
from agentic_rl.config.schema import Config


def with_group_sizes(config: Config, available: AvailableDevices, trainer_unit: int) -> Config:
    """Returns the config with numbers for the sizes that are `auto` and that labels decide."""
    if not isinstance(available, OfferedDevices):  # one machine, or a cluster that is only planned
        return config
    groups = NodeGroups(available.device, available.offers, config.cluster.nodes)
    roles = [TRAINER, SAMPLER, *[REWARD_MODEL] * bool(config.reward_model.path)]
    nodes = {role: set(groups.of(role)) for role in (*roles, AGENTS)}
    if not any(map(groups.has_labels, roles)):
        return config
    if not available.device.is_accelerator:  # the agents' cores would count as devices
        for role in (role for role in roles if not groups.has_labels(role)):
            nodes[role] = nodes[role] - nodes[AGENTS] or nodes[role]
    return _Sizes(config, groups, nodes, trainer_unit).resolved()


def free_in_order(config: Config, layout: Layout, available: AvailableDevices) -> tuple[int, ...]:
    """Returns the devices on each node, in the order in which the layout numbers them."""
    if not (config.cluster.nodes and isinstance(available, OfferedDevices)):
        return available.free or ()
    groups = NodeGroups(available.device, available.offers, config.cluster.nodes)
    return tuple(count for _, count in groups.share_out(layout))


class _Sizes:
    def __init__(
        self, config: Config, groups: NodeGroups, nodes: dict[str, set[Offer]], trainer_unit: int
    ) -> None:
        self._config, self._groups, self._nodes, self._unit = config, groups, nodes, trainer_unit
        self._left = {node: node.free for group in nodes.values() for node in group}

    def resolved(self) -> Config:
        if REWARD_MODEL in self._nodes:
            self._set_aside_reward_model()
        counts = {"disaggregated": self._apart, "hybrid": self._overlapping}
        devices = counts.get(self._config.cluster.placement, self._together)()
        self._fill_in("cluster.devices", devices + self._reward_model_devices)
        return self._config

    @property
    def _reward_model_devices(self) -> int:
        return self._config.reward_model_replicas * self._config.reward_model.tensor_parallel

    def _set_aside_reward_model(self) -> None:
        """With nodes of its own, it need not take turns."""
        group, size = self._nodes[REWARD_MODEL], self._config.reward_model.tensor_parallel
        policy = [self._nodes[role] for role in (TRAINER, SAMPLER)]
        own = group.difference(*(nodes for nodes in policy if not group < nodes))
        if own and self._groups.has_labels(REWARD_MODEL):
            self._fill_in("reward_model.replicas", max(1, sum(n.free // size for n in own)))
        missing = self._reward_model_devices
        self._groups.require([REWARD_MODEL], missing, count_free(group))
        for node in sorted(group, key=lambda n: (sum(n in nodes for nodes in policy), n.id)):
            self._left[node] -= (taken := min(missing, node.free))
            missing -= taken

    def _together(self) -> int:
        roles = [TRAINER, SAMPLER]
        roles += [REWARD_MODEL] * (REWARD_MODEL in self._nodes and not self._reward_model_devices)
        suitable = set(self._groups.of(*roles))
        found = self._count(suitable.intersection(*map(self._nodes.__getitem__, roles)) or suitable)
        self._groups.require(roles, max(self._unit, self._fewest_for_samplers), found)
        return found

    def _apart(self) -> int:
        """Nodes that suit both roles go to the samplers if their group is within the trainer's."""
        trainer, sampler = self._nodes[TRAINER], self._nodes[SAMPLER]
        keys, fewest = self._config.rollout, self._fewest_for_samplers
        self._groups.require([SAMPLER], fewest, self._count(sampler))
        if keys.replicas == "auto" and trainer != sampler:
            own = self._count(sampler if sampler < trainer else sampler - trainer)
            replicas = self._within_devices(max(1, own // keys.replica_size))
            self._fill_in("rollout.replicas", replicas)
        samplers = self._fewest_for_samplers
        ranks = self._count(trainer) - max(0, samplers - self._count(sampler - trainer))
        self._groups.require([TRAINER], self._unit, ranks)
        return ranks + samplers

    def _overlapping(self) -> int:
        """The roles share the nodes that suit both."""
        trainer, sampler = self._nodes[TRAINER], self._nodes[SAMPLER]
        self._groups.require([TRAINER], self._unit, self._count(trainer))
        self._groups.require([SAMPLER], self._fewest_for_samplers, self._count(sampler))
        if self._config.cluster.devices == "auto":
            replicas = self._count(sampler) // self._config.rollout.replica_size
            self._fill_in("rollout.replicas", replicas)
            if self._count(sampler - trainer):  # or the trainer must leave the samplers some
                self._fill_in("cluster.trainer_devices", self._count(trainer))
        wanted = self._config.cluster.trainer_devices
        ranks = self._count(trainer) if wanted == "auto" else wanted
        return min(ranks + self._fewest_for_samplers, self._count(trainer | sampler))

    def _within_devices(self, replicas: int) -> int:
        """If `cluster.devices` is less than the groups have, both roles shrink alike."""
        if (devices := self._config.cluster.devices) == "auto":
            return replicas
        devices, size = devices - self._reward_model_devices, self._config.rollout.replica_size
        ideal = replicas * devices / self._count(self._nodes[TRAINER] | self._nodes[SAMPLER])
        ranks = range(self._unit, self._count(self._nodes[TRAINER]) + 1, self._unit)
        fitting = (n for n in range(1, replicas + 1) if devices - n * size in ranks)
        return min(fitting, key=lambda n: abs(n - ideal), default=replicas)

    @property
    def _fewest_for_samplers(self) -> int:
        keys = self._config.rollout
        return keys.replica_size * (1 if keys.replicas == "auto" else keys.replicas)

    def _count(self, nodes: set[Offer]) -> int:
        return sum(self._left[node] for node in nodes)

    def _fill_in(self, key: str, size: int) -> None:
        section, name = key.split(".")
        if getattr(getattr(self._config, section), name) == "auto":
            self._config = self._config.with_values({key: size})
