"""Spreading a model over the ranks with FSDP2, and putting a tensor together again."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers.modeling_layers import GradientCheckpointingLayer

from agentic_rl.devices.offload import Offload
from agentic_rl.trainers.backend import TrainerSettings
from agentic_rl.weights.pieces import Piece


def decoder_layers(model: Any) -> list[nn.Module]:
    return [m for m in model.get_decoder().modules() if isinstance(m, GradientCheckpointingLayer)]


def shard(root: nn.Module, model: Any, settings: TrainerSettings) -> None:
    """Shards by layer. A vision encoder stays with the root, as not every rank has an image."""
    mesh = init_device_mesh(settings.device.kind, (dist.get_world_size(),))
    # Inputs stay as they are, or a temperature would be rounded.
    precision = MixedPrecisionPolicy(settings.dtype, torch.float32, cast_forward_inputs=False)
    for part in (*decoder_layers(model), root):
        for parameter in part.parameters():
            if parameter.requires_grad and not isinstance(parameter, DTensor):
                parameter.data = parameter.data.float()  # a layer at a time, to spare the host
        sharded = fully_shard(part, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
        sharded.set_force_sum_reduction_for_comms(True)  # not every backend can average


@torch.no_grad()
def local(tensor: Tensor) -> Tensor:
    assert isinstance(tensor, DTensor)
    return tensor.to_local()


@torch.no_grad()
def whole(tensor: Tensor, memory: Offload) -> Tensor:
    """Gathers a sharded tensor. It is collective."""
    assert isinstance(tensor, DTensor)
    own, mesh = memory.readable(local(tensor)), tensor.device_mesh
    spread = DTensor.from_local(
        own, mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride()
    )
    return spread.full_tensor()


def own_piece(name: str, tensor: Tensor, memory: Offload) -> Piece:
    """This rank's rows of a sharded tensor, of which the last ranks may have none."""
    first = dist.get_rank() * -(-len(tensor) // dist.get_world_size())
    offsets = (first, *[0] * (tensor.ndim - 1))
    return Piece(name, tuple(tensor.shape), offsets, memory.current(local(tensor)))
