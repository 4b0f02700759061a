"""Patches for megatron-core 0.16: some for every device, and those that let it run on a CPU.

On a CPU, its modules get a stand-in for the name `torch`, and other code keeps the real one.
Replacing torch's own factories would break `with torch.device(...)`, after which transformers
silently loads models with uninitialised buffers.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch


def patch_megatron() -> None:
    """Call after importing Megatron, on any device."""
    # It prefers Transformer Engine's or Apex's Adam where one is installed. Those count their
    # updates in another place, which a checkpoint would silently miss.
    vars(sys.modules["megatron.core.optimizer"])["USING_PYTORCH_OPTIMIZER"] = True
    # The experts' router tests this name against None, but only Transformer Engine defines it.
    vars(sys.modules["megatron.core.transformer.moe.moe_utils"]).setdefault("te_general_gemm", None)
    # Recomputation saves and restores the device's generator, which our models never draw from.
    for name in ("_get_cuda_rng_state", "_set_cuda_rng_state"):
        vars(sys.modules["megatron.core.tensor_parallel.random"])[name] = lambda *_, **__: None
    _forget_routes()


@functools.cache
def _forget_routes() -> None:
    """The experts' dispatcher keeps its last routing weights, and through them their graph.

    With recomputation, that is every layer's input and its gradient, which no offload frees.
    """
    module = sys.modules["megatron.core.transformer.moe.token_dispatcher"]
    combine = module.MoEAlltoAllTokenDispatcher.combine_postprocess

    def combine_and_forget(dispatcher: Any, *args: Any, **kwargs: Any) -> Any:
        output = combine(dispatcher, *args, **kwargs)
        dispatcher.probs = dispatcher.routing_map = None
        dispatcher.reversed_local_input_permutation_mapping = None
        return output

    module.MoEAlltoAllTokenDispatcher.combine_postprocess = combine_and_forget


@functools.cache
def patch_megatron_for_cpu(kind: str = "cpu") -> None:
    """Call after importing Megatron. A dry run's kind of device is "meta"."""
    stand_in = _torch_without_cuda(torch.device(kind))
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("torch") is torch:
            vars(module)["torch"] = stand_in
    dispatcher = vars(sys.modules["megatron.core.transformer.moe.token_dispatcher"])
    dispatcher["maybe_move_tensor_to_cpu"] = _on_host
    # Gloo would copy the whole model, twice an update, to exchange it with nobody.
    buffers = vars(sys.modules["megatron.core.distributed.param_and_grad_buffer"])
    for name in ("dist_all_gather_func", "dist_reduce_scatter_func"):
        buffers[name] = _skipped_when_alone(buffers[name])
    # Its optimizers sort parameters by comparing type() with "torch.cuda.FloatTensor".
    torch.Tensor.type = _with_cuda_names(torch.Tensor.type)  # type: ignore[method-assign]
    # It calls this on an embedding that is tied across pipeline stages.
    torch.Tensor.cuda = functools.partialmethod(torch.Tensor.to, kind)  # type: ignore[method-assign, assignment]


def _torch_without_cuda(device: torch.device) -> "_Overlay":
    # The experts' dispatcher copies its token counts to the host on a side stream.
    stream = SimpleNamespace(record_event=lambda: SimpleNamespace(synchronize=_do_nothing))
    cuda = _Overlay(
        torch.cuda,
        current_device=lambda: device,  # passed as the `device` of its buffers
        synchronize=_do_nothing,
        Stream=lambda: stream,
        current_stream=lambda: stream,
        stream=contextlib.nullcontext,
    )
    return _Overlay(
        torch,
        cuda=cuda,
        # Its schedules and optimizers make small tensors with a literal device="cuda".
        zeros=_on(device, torch.zeros),
        tensor=_on(device, torch.tensor),
    )


def _do_nothing(*_: object, **__: object) -> None:
    return None


def _on_host(value: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    """Megatron turns the experts' token counts into plain numbers only when they are on a GPU."""
    if not isinstance(value, torch.Tensor):
        return value
    return np.array(value.tolist()) if as_numpy else value.cpu()


def _skipped_when_alone(collective: Callable[..., Any]) -> Callable[..., Any]:
    def run(output: torch.Tensor, input: torch.Tensor, *, group: Any, **options: Any) -> Any:
        if group.size() == 1 and output.data_ptr() == input.data_ptr():
            return None
        return collective(output, input, group=group, **options)

    return run


class _Overlay:
    """A module with some of its names replaced."""

    def __init__(self, module: ModuleType, **replacements: object) -> None:
        self._module = module
        vars(self).update(replacements)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _on(device: torch.device, factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = device
        return factory(*args, **kwargs)

    return make


def _with_cuda_names(original: Callable[..., Any]) -> Callable[..., Any]:
    def tensor_type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = original(tensor, *args, **kwargs)
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if isinstance(result, str) and caller.startswith("megatron."):
            return "torch.cuda." + result.rpartition(".")[2]
        return result

    return tensor_type
