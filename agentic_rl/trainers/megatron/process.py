"""Preparing a process to run Megatron."""

import functools
import warnings

import torch

from agentic_rl.devices.device import Device
from agentic_rl.devices.megatron_cpu import patch_megatron_for_cpu
from agentic_rl.devices.megatron_patches import patch_megatron


@functools.cache
def start_megatron(device: Device) -> None:
    """Call before importing anything else from this package."""
    # Megatron announces each CUDA library that it lacks, and uses names that torch has renamed.
    warnings.filterwarnings("ignore", module=r"megatron\.")
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")
    import megatron.core.models.gpt.gpt_layer_specs
    import megatron.core.optimizer

    patch_megatron()
    if device.kind == "cpu":
        patch_megatron_for_cpu()
    store = torch.distributed.HashStore()  # in memory: a single rank needs no rendezvous port
    torch.distributed.init_process_group(
        device.collective_backend, store=store, rank=0, world_size=1
    )
    megatron.core.parallel_state.initialize_model_parallel()
