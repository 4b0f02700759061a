"""SGLang 0.5.23's arguments and variables on each kind of device."""

import os
from typing import Any

from agentic_rl.devices.device import Device, Variables

_LEAST_CPU_CACHE_TOKENS = 16384


def arguments(device: Device, context_tokens: int) -> dict[str, Any]:
    if device.kind == "cuda":
        # Other kernels rearrange the experts' weights, under the graphs that were captured.
        return {"moe_runner_backend": "triton"}
    if device.is_accelerator:
        return {}
    return {
        "attention_backend": "torch_native",
        "disable_cuda_graph": True,
        "enable_memory_saver": False,  # `sglang_cpu.MemorySaver` takes its place
        "max_total_tokens": max(2 * context_tokens, _LEAST_CPU_CACHE_TOKENS),
        "mem_fraction_static": 0.95,  # that sizes the cache, and other processes share the memory
    }


def variables(device: Device, *, sleeps: bool) -> Variables:
    if device.kind == "npu":
        # Weights in the NZ format can be neither woken nor replaced.
        return {"SGLANG_NPU_DISABLE_ACL_FORMAT_WEIGHT": "1"}
    if device.kind == "cuda":
        # SGLang would turn it off, and both ends of a broadcast must agree. A trainer has it on.
        return {} if sleeps else {"NCCL_CUMEM_ENABLE": os.environ.get("NCCL_CUMEM_ENABLE", "1")}
    return {"SGLANG_USE_CPU_ENGINE": "1"}
