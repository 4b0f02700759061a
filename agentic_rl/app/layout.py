"""Fitting the config's parallel layout to the model and the devices, or saying why it cannot."""

import math
from bisect import bisect
from collections import Counter
from itertools import accumulate

from transformers import PreTrainedConfig

from agentic_rl.agents.roles_config import RoleModel
from agentic_rl.app.group_sizes import free_in_order, with_group_sizes
from agentic_rl.app.role_models import about
from agentic_rl.app.splits import check_splits
from agentic_rl.cluster.layout import (
    REWARD_MODEL,
    SAMPLER,
    TRAINER,
    AvailableDevices,
    DeviceRange,
    Layout,
    samplers_of,
)
from agentic_rl.config.schema import Config
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.errors import UserError
from agentic_rl.models.architecture import expert_count
from agentic_rl.models.registry import can_branch
from agentic_rl.samplers.config import SAMPLERS

_USUAL_HYBRID_SHARE = 3 / 4  # of the devices, for the trainer


def fit_layout(config: Config, model: PreTrainedConfig, available: AvailableDevices) -> Layout:
    config = with_group_sizes(config, available, _trainer_unit(config))
    keys, rollout = config.trainer, config.rollout
    devices = _devices(config, available) - _others_devices(config)
    replicas = _replicas(config, available, devices)
    ranks = _trainer_ranks(config, devices, replicas * rollout.replica_size)
    trainer = Parallelism(
        tensor=keys.tensor_parallel,
        pipeline=keys.pipeline_parallel,
        virtual_pipeline=keys.virtual_pipeline_parallel,
        data=ranks // (keys.tensor_parallel * keys.context_parallel * keys.pipeline_parallel),
        context=keys.context_parallel,
        expert=keys.expert_parallel,
        sequence=keys.sequence_parallel and keys.tensor_parallel > 1,
    )
    engines = replicas * rollout.replica_engines
    sampler = Parallelism(rollout.tensor_parallel, data=engines, expert=rollout.expert_parallel)
    samplers = DeviceRange(sampler, 0 if _is_colocated(config) else devices - sampler.ranks)
    roles = {TRAINER: DeviceRange(trainer), SAMPLER: samplers}
    if config.reward_model.path:
        roles[REWARD_MODEL] = _place_reward_model(config, available, devices)
    roles |= _place_role_models(config, devices + _reward_model_devices(config))
    layout = Layout(available.device, roles)
    _check_model(config, trainer, layout, model)
    _check_nodes(config, layout, available)
    for name in config.roles.local:
        with about(name):
            _check_nodes(config.of_model(name), layout.of_model(name), available)
    return layout


def check_role_model(
    config: Config, layout: Layout, model: PreTrainedConfig, *, trains: bool
) -> None:
    """Checks one of `roles.models`, given its own config and layout."""
    _check_model(config, layout.trainer if trains else Parallelism(), layout, model)


def _check_model(
    config: Config, trainer: Parallelism, layout: Layout, model: PreTrainedConfig
) -> None:
    sampler = layout.sampler
    if can_branch(model):  # the layers of others are not ours to know
        check_splits(trainer, sampler.tensor, model)
    if (experts := expert_count(model.get_text_config()) or 1) % sampler.expert:
        raise UserError(
            f"rollout.expert_parallel is {sampler.expert}, which does not divide the model's "
            f"{experts} expert(s)"
        )
    if config.rollout.backend in SAMPLERS:
        SAMPLERS[config.rollout.backend].check_model(model, layout.device)


def describe_layout(config: Config, layout: Layout) -> str:
    replica = f"tensor {layout.sampler.tensor}{_describe_experts(layout.sampler)}"
    rows = {
        "placement": f"{config.cluster.placement}, on {layout.devices} x {layout.device.kind}",
        "trainer": describe_split(layout.trainer),
        "samplers": f"{layout.replicas} x {config.rollout.backend}, {replica}",
    }
    if layout.takes_turns and (own_engines := layout.own_engines):
        rows["samplers"] += f"; {len(own_engines) * layout.sampler.tensor} device(s) only sample"
    if own := layout.roles.get(REWARD_MODEL):
        where = "shared" if layout.reward_model_takes_turns else "its own"
        rows["reward"] = f"{own.parallelism.data} x {own.parallelism.tensor} device(s), {where}"
    others = (_describe_role_model(name, own) for name, own in config.roles.models.items())
    return as_table(rows | ({"roles": "; ".join(others)} if config.roles.models else {}))


def _describe_role_model(name: str, model: RoleModel) -> str:
    if model.base_url:
        return f"{name} is an API"
    kind = "trained" if model.train else "frozen"
    return f"{name} is {kind}, and sampled on {model.devices} device(s) of its own"


def describe_split(split: Parallelism) -> str:
    context = f" x context {split.context}" if split.context > 1 else ""
    sizes = f"tensor {split.tensor}{context} x pipeline {split.pipeline} x data {split.data}"
    return sizes + _describe_experts(split)


def _describe_experts(split: Parallelism) -> str:
    return f", with experts over {split.expert}" if split.expert > 1 else ""


def as_table(rows: dict[str, str]) -> str:
    return "\n".join(f"{name:<11}{text}" for name, text in rows.items())


def _is_colocated(config: Config) -> bool:
    """`auto` begins so, and is then fitted again with the keys that it chose."""
    return config.cluster.placement in ("colocated", "auto")


def _is_hybrid(config: Config) -> bool:
    return config.cluster.placement == "hybrid"


def _trainer_unit(config: Config) -> int:
    """The trainer's devices come in multiples of this."""
    keys = config.trainer
    stage = math.lcm(keys.tensor_parallel * keys.context_parallel, keys.expert_parallel)
    return keys.pipeline_parallel * stage


def _devices(config: Config, available: AvailableDevices) -> int:
    free = None if available.free is None else sum(available.free)
    devices = config.cluster.devices
    if devices == "auto":
        devices = (available.device.is_accelerator and free) or _fewest_devices(config)
    if free is not None and devices > free:
        raise UserError(
            f"the run needs {devices} {available.device.ray_resource}(s), and {free} are free; "
            "see cluster.devices"
        )
    if devices <= _reward_model_devices(config):
        raise UserError(f"reward_model.replicas would take all of the run's {devices} device(s)")
    if devices <= (others := _others_devices(config)):
        raise UserError(
            f"each local model in roles.models samples on devices of its own, so the run needs "
            f"more than {others}, and it has {devices}; see cluster.devices"
        )
    return devices


def _others_devices(config: Config) -> int:
    """Counts the devices that neither the trainer nor the policy's samplers have."""
    return _reward_model_devices(config) + sum(own.devices for own in config.roles.local.values())


def _place_role_models(config: Config, first: int) -> dict[str, DeviceRange]:
    """Gives the run's last devices to the samplers of `roles.models`."""
    places = {}
    for name, own in config.roles.local.items():
        engines = own.devices // own.tensor_parallel
        split = Parallelism(own.tensor_parallel, data=engines, expert=own.expert_parallel)
        places[samplers_of(name)], first = DeviceRange(split, first), first + own.devices
    return places


def _reward_model_devices(config: Config) -> int:
    return config.reward_model_replicas * config.reward_model.tensor_parallel


def _place_reward_model(config: Config, available: AvailableDevices, others: int) -> DeviceRange:
    """Returns the reward model's devices, which follow the other roles' or are the same."""
    size = config.reward_model.tensor_parallel
    if replicas := config.reward_model_replicas:
        return DeviceRange(Parallelism(size, data=replicas), others)
    if size > others:
        raise UserError(f"reward_model.tensor_parallel is {size}, and the run has {others} devices")
    return DeviceRange(
        Parallelism(size, data=others // size if available.device.is_accelerator else 1)
    )


def _fewest_devices(config: Config) -> int:
    unit, rollout = _trainer_unit(config), config.rollout
    samplers = rollout.replica_size * (1 if rollout.replicas == "auto" else rollout.replicas)
    if _is_hybrid(config):
        wanted, size = config.cluster.trainer_devices, rollout.replica_size
        policy = max(samplers, size + (math.lcm(unit, size) if wanted == "auto" else wanted))
    else:
        policy = unit * math.ceil(samplers / unit) if _is_colocated(config) else unit + samplers
    return policy + _others_devices(config)


def _replicas(config: Config, available: AvailableDevices, devices: int) -> int:
    wanted, size = config.rollout.replicas, config.rollout.replica_size
    if wanted != "auto":
        return wanted
    if not available.device.is_accelerator and not _is_hybrid(config):
        return 1
    if _is_colocated(config) or _is_hybrid(config):
        return max(1, devices // size)
    up_to_half = range(1, devices // 2 // size + 1)
    return max(
        (n for n in up_to_half if (devices - n * size) % _trainer_unit(config) == 0), default=1
    )


def _trainer_ranks(config: Config, devices: int, for_samplers: int) -> int:
    if for_samplers > devices:
        size = "expert_parallel" if config.rollout.expert_parallel > 1 else "tensor_parallel"
        raise UserError(
            f"the samplers need {for_samplers} devices (rollout.replicas x "
            f"rollout.{size}), and the run has {devices}; see cluster.devices"
        )
    if _is_hybrid(config):
        return _hybrid_ranks(config, devices, for_samplers)
    ranks = devices if _is_colocated(config) else devices - for_samplers
    if not ranks or ranks % _trainer_unit(config):
        beside = "" if _is_colocated(config) else f" beside the samplers' {for_samplers}"
        raise UserError(
            f"the trainer needs a multiple of {_trainer_unit(config)} devices for its parallel "
            f"layout, and has {ranks}{beside}; see cluster.devices"
        )
    return ranks


def _hybrid_ranks(config: Config, devices: int, for_samplers: int) -> int:
    """The trainer has the first devices and the samplers the last. A replica shares all or none."""
    unit, size, wanted = (
        _trainer_unit(config),
        config.rollout.replica_size,
        config.cluster.trainer_devices,
    )
    possible = [n for n in range(devices - for_samplers, devices, size) if n and n % unit == 0]
    if wanted == "auto" and possible:
        return min(possible, key=lambda ranks: abs(ranks - _USUAL_HYBRID_SHARE * devices))
    if isinstance(wanted, int) and wanted in possible:
        return wanted
    choices = f"it can be {', '.join(map(str, possible))}" if possible else "see cluster.devices"
    raise UserError(
        f"cluster.trainer_devices: of {devices} devices, the trainer needs a multiple of {unit} "
        f"that leaves whole replicas of {size}, at least one, and no device unused; {choices}"
    )


def _check_nodes(config: Config, layout: Layout, available: AvailableDevices) -> None:
    free = free_in_order(config, layout, available)
    firsts, backend = list(accumulate(free)), config.rollout.backend
    # An engine that has peers must stay on one node, though its replica need not.
    is_alone = config.rollout.replica_engines == 1
    may_span = is_alone and backend in SAMPLERS and SAMPLERS[backend].spans_nodes
    for role, section in ((SAMPLER, "rollout"), (REWARD_MODEL, "reward_model")):
        if not (own := layout.roles.get(role)):
            continue
        spans = may_span and role == SAMPLER
        for engine in map(own.engine, range(own.parallelism.data)):
            shares = Counter(bisect(firsts, device) for device in engine).values()
            if len(set(shares) if spans else shares) > 1:
                raise UserError(
                    f"a {role} needs its {len(engine)} devices on one node"
                    f"{', or as many on each of several' if spans else ''} "
                    f"({section}.tensor_parallel), and the nodes have {free} free"
                )


def check_trainer_split(layout: Layout, model: PreTrainedConfig) -> None:
    """Checks that the trainer's layout can split a model that no sampler holds."""
    if can_branch(model):
        check_splits(layout.trainer, 1, model)
