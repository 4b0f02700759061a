"""Patches that megatron-core 0.16 needs on every device. Apply them after importing it."""

import functools
import sys
from typing import Any


def patch_megatron() -> None:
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
