"""Activations that the backward pass makes again, as their inputs are kept anyway."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

_Recipe = Callable[[], Tensor]


def rederivable(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    output, kept = function(x), x.detach()
    if output.requires_grad:
        vars(output)["recipe"] = output._version, lambda: function(kept)
    return output


def rederiving() -> saved_tensors_hooks:
    """Inside this, autograd keeps the recipe of a `rederivable` in its place."""
    return saved_tensors_hooks(_pack, _unpack)


def _pack(tensor: Tensor) -> _Recipe:
    base = tensor._base  # Megatron's linear layers may keep an alias
    source = base if base is not None and _geometry(base) == _geometry(tensor) else tensor
    version, recipe = vars(source).get("recipe", (None, None))
    kept = tensor.detach()
    return recipe if version == tensor._version else lambda: kept


@torch.no_grad()
def _unpack(recipe: _Recipe) -> Tensor:
    return recipe()


def _geometry(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()
