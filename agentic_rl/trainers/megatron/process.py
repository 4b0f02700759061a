"""Preparing a process to be one of Megatron's ranks."""

import functools
import warnings

import torch

from agentic_rl.core.parallelism import Parallelism
from agentic_rl.devices.device import Device
from agentic_rl.devices.megatron_patches import patch_megatron
from agentic_rl.devices.rendezvous import TIMEOUT, Rendezvous, connecting_quietly


@functools.cache
def start_megatron(
    device: Device, parallelism: Parallelism, rank: int, rendezvous: Rendezvous
) -> None:
    """Call before importing anything else from this package."""
    # Megatron announces each CUDA library that it lacks, and uses names that torch has renamed.
    warnings.filterwarnings("ignore", module=r"(megatron|mindspeed)\.")
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")
    with device.adapting_megatron():
        import megatron.core.models.gpt.gpt_layer_specs
        import megatron.core.optimizer
    patch_megatron()
    _join_groups(device, parallelism, rank, rendezvous)
    # Our models draw no random numbers, so they get the tracker that tracks nothing.
    megatron.core.tensor_parallel.random.initialize_rng_tracker(inference_rng_tracker=True)


@connecting_quietly()
def _join_groups(
    device: Device, parallelism: Parallelism, rank: int, rendezvous: Rendezvous
) -> None:
    from megatron.core import parallel_state

    store = rendezvous.store("trainer", parallelism.ranks)
    torch.distributed.init_process_group(
        device.collective_backend,
        store=store,
        rank=rank,
        world_size=parallelism.ranks,
        timeout=TIMEOUT,
    )
    runs = parallelism.virtual_pipeline
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=parallelism.tensor,
        context_parallel_size=parallelism.context,
        pipeline_model_parallel_size=parallelism.pipeline,
        virtual_pipeline_model_parallel_size=runs if runs > 1 else None,
        expert_model_parallel_size=parallelism.expert,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=int(TIMEOUT.total_seconds() // 60),
        create_gloo_process_groups=False,  # only its own checkpoints use them
    )
