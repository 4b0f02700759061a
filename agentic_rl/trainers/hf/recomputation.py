"""Keeping only each layer's input for the backward pass, switched on for a batch at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint


class Recomputation:
    """transformers' own needs the layers in training mode, which would turn their dropout on."""

    def __init__(self, layers: list[nn.Module]) -> None:
        self.is_on = False
        for layer in layers:
            layer.forward = partial(self._forward, layer.forward)

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_on:
            return forward(*args, **kwargs)
        with_options = partial(forward, **kwargs)
        return checkpoint(with_options, *args, use_reentrant=False, preserve_rng_state=False)
