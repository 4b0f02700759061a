"""Fitting the config's parallel layout to the model and the devices, or saying why it cannot."""

import math

from transformers import PreTrainedConfig

from agentic_rl.config.schema import Config
from agentic_rl.core.errors import UserError
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.devices.device import Device
from agentic_rl.weights.architecture import expert_count


def fit_layout(config: Config, model: PreTrainedConfig, device: Device) -> Parallelism:
    keys = config.trainer
    replica = keys.tensor_parallel * keys.pipeline_parallel
    needed = keys.pipeline_parallel * math.lcm(keys.tensor_parallel, keys.expert_parallel)
    devices = _trainer_devices(config, device, needed)
    parallelism = Parallelism(
        tensor=keys.tensor_parallel,
        pipeline=keys.pipeline_parallel,
        virtual_pipeline=keys.virtual_pipeline_parallel,
        data=devices // replica,
        expert=keys.expert_parallel,
        sequence=keys.sequence_parallel and keys.tensor_parallel > 1,
    )
    _check_model(parallelism, model)
    return parallelism


def _trainer_devices(config: Config, device: Device, needed: int) -> int:
    present, wanted = device.count(), config.cluster.devices
    for_sampler = int(config.cluster.placement == "disaggregated")
    devices = (present or needed + for_sampler) if wanted == "auto" else wanted
    if present and devices > present:
        raise UserError(f"cluster.devices is {devices}, but this machine has {present}")
    left = devices - for_sampler
    if not left or left % needed:
        raise UserError(
            f"the trainer needs a multiple of {needed} devices for its parallel layout, "
            f"and has {left}{' beside the sampler' if for_sampler else ''}; "
            "see cluster.devices"
        )
    return left


def _check_model(parallelism: Parallelism, model: PreTrainedConfig) -> None:
    experts = expert_count(model)
    stages = parallelism.pipeline * parallelism.virtual_pipeline
    splits = [
        ("tensor_parallel", parallelism.tensor, model.num_key_value_heads, "key-value heads"),
        ("tensor_parallel", parallelism.tensor, model.intermediate_size, "feed-forward channels"),
        (
            "pipeline_parallel x virtual_pipeline_parallel",
            stages,
            model.num_hidden_layers,
            "layers",
        ),
        ("expert_parallel", parallelism.expert, experts or 1, "expert(s)"),
    ]
    for key, parts, size, what in splits:
        if size % parts:
            raise UserError(
                f"trainer.{key} is {parts}, which does not divide the model's {size} {what}"
            )
    if parallelism.virtual_pipeline > 1 and parallelism.pipeline == 1:
        raise UserError("trainer.virtual_pipeline_parallel needs trainer.pipeline_parallel above 1")
    if experts and parallelism.tensor > 1 and not parallelism.sequence:
        raise UserError("with experts, trainer.tensor_parallel needs trainer.sequence_parallel")
