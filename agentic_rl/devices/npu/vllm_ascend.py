"""Patches for the workers of vllm-ascend 0.23.0."""

from collections.abc import Callable
from typing import Any

from torch import nn

_EXPERT_WEIGHTS = ("w13_weight", "w2_weight")


def keep_experts_in_place(worker: Any) -> None:
    """After loading, the experts' weights are transposed for the kernels, and lose their loaders.
    Waking transposes them back, which leaves a model that writes nonsense.

    Repeating the first step would allocate outside the pool that sleeps, at addresses that the
    captured graphs don't know. So the kernels' tensors stay, and loaders write through a view.
    """
    experts = [
        (layer, name, getattr(layer, name))
        for layer in worker.get_model().modules()
        for name in _EXPERT_WEIGHTS
        if hasattr(layer, name)
    ]
    for layer, _, weight in experts:
        weight.weight_loader = _transposing(layer.weight_loader)
    wake_up = worker.wake_up

    def wake_up_unchanged(tags: list[str] | None = None) -> None:
        wake_up(tags)
        for layer, name, weight in experts:
            setattr(layer, name, weight)

    worker.wake_up = wake_up_unchanged


def _transposing(loader: Callable[..., Any]) -> Callable[..., Any]:
    def load(weight: nn.Parameter, *args: Any, **kwargs: Any) -> Any:
        as_stored = nn.Parameter(weight.transpose(1, 2), requires_grad=False)
        return loader(as_stored, *args, **kwargs)

    return load
