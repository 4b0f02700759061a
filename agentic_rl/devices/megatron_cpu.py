"""Patches that let megatron-core 0.16 run on a CPU.

Megatron's modules get a stand-in for the name `torch`, and other code keeps the real one.
Replacing torch's own factories would break `with torch.device(...)`, after which transformers
silently loads models with uninitialised buffers.
"""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch


@functools.cache
def patch_megatron_for_cpu() -> None:
    """Call after importing Megatron."""
    stand_in = _Overlay(
        torch,
        # Megatron passes this as the `device` of its buffers.
        cuda=_Overlay(torch.cuda, current_device=lambda: torch.device("cpu")),
        # Its schedules and optimizers make small tensors with a literal device="cuda".
        zeros=_on_cpu(torch.zeros),
        tensor=_on_cpu(torch.tensor),
    )
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("torch") is torch:
            vars(module)["torch"] = stand_in
    # Its optimizers sort parameters by comparing type() with "torch.cuda.FloatTensor".
    torch.Tensor.type = _with_cuda_names(torch.Tensor.type)  # type: ignore[method-assign]


class _Overlay:
    """A module with some of its names replaced."""

    def __init__(self, module: ModuleType, **replacements: object) -> None:
        self._module = module
        vars(self).update(replacements)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


def _with_cuda_names(original: Callable[..., Any]) -> Callable[..., Any]:
    def tensor_type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = original(tensor, *args, **kwargs)
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if isinstance(result, str) and caller.startswith("megatron."):
            return result.replace("torch.", "torch.cuda.")
        return result

    return tensor_type
