"""Patches that megatron-core 0.16 needs on every device. Apply them after importing it."""

import sys


def patch_megatron() -> None:
    # It prefers Transformer Engine's or Apex's Adam where one is installed. Those count their
    # updates in another place, which a checkpoint would silently miss.
    vars(sys.modules["megatron.core.optimizer"])["USING_PYTORCH_OPTIMIZER"] = True
    # The experts' router tests this name against None, but only Transformer Engine defines it.
    vars(sys.modules["megatron.core.transformer.moe.moe_utils"]).setdefault("te_general_gemm", None)
    # Recomputation saves and restores the device's generator, which our models never draw from.
    for name in ("_get_cuda_rng_state", "_set_cuda_rng_state"):
        vars(sys.modules["megatron.core.tensor_parallel.random"])[name] = lambda *_, **__: None
