"""The route of each token in the embedded sampler's cache."""

import numpy as np
import torch
from torch import Tensor, nn

from agentic_rl.core.routes import Experts, expert_dtype
from agentic_rl.models.architecture import active_expert_count, expert_count


class RouteCache:
    """The experts that each cached token was routed to.

    It is on the host, and has the slots of the cache of keys and values.
    """

    def __init__(self, model: nn.Module) -> None:
        # What a router returns differs by family and release, but not what its experts are given.
        layers = [module for name, module in model.named_modules() if name.endswith(".experts")]
        for layer in layers:
            layer.register_forward_pre_hook(lambda _, args: self._chosen.append(args[1]))
        config = model.config
        self._shape = len(layers), active_expert_count(config)
        self._dtype = expert_dtype(expert_count(config))
        self._chosen: list[Tensor] = []  # by each layer, in the pass under way

    def allocate(self, slots: int) -> None:
        self._chosen.clear()
        self._experts: Experts = np.empty((slots, *self._shape), self._dtype)

    def keep(self, slots: Tensor) -> None:
        """Files the routes of the pass that has just run."""
        self._experts[slots.cpu().numpy()] = torch.stack(self._chosen, 1).cpu().numpy()
        self._chosen.clear()

    def __getitem__(self, slots: list[int]) -> Experts:
        return self._experts[slots]
