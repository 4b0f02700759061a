"""A vLLM 0.23.0 platform for CPUs in plain PyTorch, so that nothing has to be compiled."""

import os

OPT_IN = "AGENTIC_RL_VLLM_CPU"


def register() -> str | None:
    """vLLM's entry point. It asks every installed plugin, and refuses to start if two answer."""
    return f"{__name__}.platform.PlainCpuPlatform" if os.environ.get(OPT_IN) == "1" else None
