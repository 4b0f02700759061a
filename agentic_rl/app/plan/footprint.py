"""The cluster to size a job for, the memory of each phase of a step, and why it does not fit."""

import argparse
import math
from dataclasses import dataclass

from agentic_rl.cluster.layout import SAMPLER, AvailableDevices, Layout
from agentic_rl.config.schema import Config
from agentic_rl.devices.device import Device
from agentic_rl.devices.host import usable_memory_bytes
from agentic_rl.devices.selection import DEVICES, local_device
from agentic_rl.samplers.backend import SamplerMemory
from agentic_rl.trainers.dry_run.job import RankReport

_SAMPLER_REMEDY = (
    "raise rollout.tensor_parallel, rollout.expert_parallel or rollout.memory_fraction, or lower "
    "rollout.max_context_tokens"
)
_AWAKE_REMEDY = "lower rollout.memory_fraction, or turn on trainer.offload"
_REMEDIES = {
    "train": "split the model over more devices, use LoRA, or lower rollout.max_context_tokens",
    "sync": "raise rollout.tensor_parallel, or split the trainer's model over more devices",
    "rollout": _AWAKE_REMEDY,
    "save": _AWAKE_REMEDY,
}
_REMEDIES_APART = _REMEDIES | {"sync": "lower cluster.sync_bucket_mib or rollout.memory_fraction"}
GIB = 2**30
_ASSUMED_DEVICES, _ASSUMED_GIB = 8, 64


@dataclass(frozen=True)
class Hardware:
    available: AvailableDevices
    device_bytes: int
    is_here: bool
    host_bytes: int | None = None  # of a node with accelerators, if it is known

    @property
    def is_one_memory(self) -> bool:
        """Whether all the devices are processes on one CPU, which share `device_bytes`."""
        return self.available.free is None

    @property
    def node_size(self) -> int:
        return max(self.available.free or (1,))


def find_hardware(config: Config, flags: argparse.Namespace) -> Hardware:
    """Returns the hardware to plan for, and prints what it assumes about absent devices."""
    cluster = config.cluster
    is_described = flags.nodes or flags.devices_per_node or flags.device_gib or flags.host_gib
    device = DEVICES.get(cluster.device) or local_device("auto")
    if is_described and cluster.device == "auto" and not device.is_accelerator:
        device = DEVICES["npu"]
    here = device.count()
    if not is_described and (here is None or (here and not cluster.address)):
        available = AvailableDevices(device, (here,) if here else None)
        return Hardware(available, device.memory_bytes(), True, here and usable_memory_bytes())
    size = flags.devices_per_node or here or _ASSUMED_DEVICES
    count = size * (flags.nodes or 1)
    if not flags.nodes and cluster.devices != "auto":
        count = cluster.devices
        size = size if flags.devices_per_node or cluster.address else count
    nodes = tuple(min(size, left) for left in range(count, 0, -size))
    gib = flags.device_gib or (device.memory_bytes() / GIB if here else _ASSUMED_GIB)
    print(f"Assuming {count} {device.ray_resource}(s) of {gib:.4g} GiB, on {len(nodes)} node(s).")
    host = flags.host_gib and math.floor(flags.host_gib * GIB)
    return Hardware(AvailableDevices(device, nodes), math.floor(gib * GIB), False, host)


def process_bytes(device: Device) -> float:
    """Beside its tensors: measured on a CPU, and assumed for an accelerator's runtime."""
    return (2 if device.is_accelerator else 0.6) * GIB


@dataclass(frozen=True)
class Phase:
    """Bytes on the fullest device of each side, and on the fullest of all."""

    trainer: float
    sampler: float
    total: float


@dataclass(frozen=True)
class Footprint:
    layout: Layout
    hardware: Hardware
    episode_tokens: int
    stages: list[RankReport]
    sampler: SamplerMemory
    repetition: float  # the tokens that the trainer computes for groups, over their forest's

    @property
    def phases(self) -> dict[str, Phase]:
        return {name: self._phase(name) for name in _REMEDIES}

    def host_bytes(self, phase: str) -> float:
        """Of the tensors on a node. In `save`, its ranks also hold a copy of their state."""
        most = max(stage.phases[phase].host_bytes for stage in self.stages)
        return node_host_bytes(self.hardware, self.layout, most, self.sampler)

    def problem(self) -> str | None:
        """The first reason why it cannot run, with the remedy."""
        if cramped := cache_problem(self.sampler, self.episode_tokens):
            return cramped
        most = self.hardware.device_bytes
        where = "the machine" if self.hardware.is_one_memory else "a device"
        for name, phase in self.phases.items():
            if phase.total > most:
                return (
                    f"the {name} phase needs {phase.total / GIB:.1f} GiB, and {where} has "
                    f"{most / GIB:.4g}, if episodes have {self.episode_tokens:,} tokens; "
                    f"{(_REMEDIES if self.layout.takes_turns else _REMEDIES_APART)[name]}"
                )
        # With no room for a copy, the ranks write their state itself.
        return host_problem(self.hardware, self.host_bytes("rollout"))

    def _phase(self, name: str) -> Phase:
        layout, idle = self.layout, process_bytes(self.layout.device)
        trainer = idle + max(self._trainer_bytes(stage, name) for stage in self.stages)
        sampler = idle + sampler_bytes(self.sampler, layout, name)
        if name == "sync" and not layout.takes_turns:  # or else it reads the trainer's own buffer
            sampler += max(stage.bucket_bytes for stage in self.stages)
        if self.hardware.is_one_memory:
            total = (
                layout.trainer.ranks * trainer + layout.roles[SAMPLER].parallelism.ranks * sampler
            )
        else:
            total = trainer + sampler if layout.takes_turns else max(trainer, sampler)
        return Phase(trainer, sampler, total)

    def _trainer_bytes(self, stage: RankReport, name: str) -> int:
        phases = stage.phases
        if self.layout.device.is_accelerator:
            return phases[name].device_bytes
        # A CPU's trainer keeps what it has freed, and its offloaded state is in the same memory.
        on_host = phases["save" if name == "save" else "rollout"].host_bytes
        return max(phases[name].device_bytes, phases["train"].device_bytes) + on_host


def sampler_bytes(sampler: SamplerMemory, layout: Layout, phase: str) -> float:
    resting = {"train": sampler.asleep, "sync": sampler.weights} if layout.takes_turns else {}
    return resting.get(phase, sampler.awake)


def node_host_bytes(
    hardware: Hardware, layout: Layout, of_a_rank: float, sampler: SamplerMemory
) -> float:
    ranks, node = layout.trainer.ranks, hardware.node_size
    sleepers = min(node, layout.roles[SAMPLER].parallelism.ranks)
    return min(node, ranks) * of_a_rank + sleepers * sampler.asleep_on_host


def host_problem(hardware: Hardware, needed: float) -> str | None:
    if hardware.host_bytes is None or needed <= hardware.host_bytes:
        return None
    return (
        f"a node's host needs at least {needed / GIB:,.1f} GiB, and has "
        f"{hardware.host_bytes / GIB:,.1f}; use more nodes or LoRA, or raise "
        "rollout.tensor_parallel or rollout.expert_parallel"
    )


def cache_problem(sampler: SamplerMemory, episode_tokens: int) -> str | None:
    if sampler.cache_tokens is None or sampler.cache_tokens >= episode_tokens:
        return None
    return (
        f"beside {sampler.weights / GIB:.1f} GiB of weights on each device, the cache holds "
        f"{sampler.cache_tokens:,} tokens, and an episode may have {episode_tokens:,}; "
        f"{_SAMPLER_REMEDY}"
    )


def describe_footprint(footprint: Footprint) -> str:
    hardware, stages, tokens = footprint.hardware, footprint.stages, footprint.episode_tokens
    where = "machine" if hardware.is_one_memory else "device"
    lines = [
        f"\nGiB on the fullest device, if episodes have {tokens:,} tokens. "
        f"The {where} has {hardware.device_bytes / GIB:.4g}.",
        f"{'':<11}{'trainer':>9}{'sampler':>9}{where:>9}",
    ]
    for name, phase in footprint.phases.items():
        sizes = (phase.trainer, phase.sampler, phase.total)
        lines.append(f"{name:<11}" + "".join(f"{size / GIB:>9.1f}" for size in sizes))
    largest = max(stage.micro_batch_tokens for stage in stages)
    recomputes = "with" if any(stage.recompute for stage in stages) else "without"
    rows = {
        "training": f"micro-batches of up to {largest:,} tokens, {recomputes} recomputation",
        "sharing": f"the trainer computes {footprint.repetition:.2f}x the prefix forest's tokens",
        "cache": _cache(footprint.sampler.cache_tokens, tokens),
        "host": _host(footprint),
        "checkpoint": f"{stages[0].checkpoint_bytes / GIB:,.1f} GiB",
    }
    if hardware.is_one_memory:
        del rows["host"]
    return "\n".join([*lines, "", *(f"{name:<11}{text}" for name, text in rows.items()), ""])


def _host(footprint: Footprint) -> str:
    usual, saving = (footprint.host_bytes(phase) for phase in ("rollout", "save"))
    text = f"{usual / GIB:,.1f} GiB of tensors on a node, and {saving / GIB:,.1f} during a save"
    if (room := footprint.hardware.host_bytes) is None:
        return f"{text}; --host-gib checks that"
    remark = ", so the run will wait for each save" if usual <= room < saving else ""
    return f"{text}; it has {room / GIB:,.1f}{remark}"


def _cache(tokens: int | None, episode_tokens: int) -> str:
    if tokens is None:
        return "not estimated for this kind of model"
    return f"{tokens:,} tokens on each engine, or {tokens // episode_tokens:,} whole episode(s)"
