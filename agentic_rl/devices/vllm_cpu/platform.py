"""What vLLM asks about the machine."""

from typing import Any

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from agentic_rl.devices.host import usable_memory_bytes


class PlainCpuPlatform(Platform):
    _enum = PlatformEnum.OOT  # as vLLM's own CPU kind, it would call compiled kernels
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        vllm_config.parallel_config.worker_cls = f"{__package__}.worker.PlainCpuWorker"
        vllm_config.parallel_config.disable_custom_all_reduce = True
        vllm_config.scheduler_config.async_scheduling = False  # it rests on CUDA streams
        # The engine calls this as it shuts down, and torch raises where there is no accelerator.
        torch.accelerator.empty_cache = lambda: None

    @classmethod
    def get_attn_backend_cls(cls, selected: Any, attn_selector_config: Any, **_: Any) -> str:
        if attn_selector_config.use_mla:
            return f"{__package__}.latent_attention.LatentAttention"
        return f"{__package__}.layers.PagedAttention"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return f"{__package__}.communicator.GlooCommunicator"

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return cls.device_name

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return usable_memory_bytes()

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return torch.get_num_threads()

    @classmethod
    def inference_mode(cls) -> torch.no_grad:
        return torch.no_grad()

    @classmethod
    def import_kernels(cls) -> None:
        """There are none."""

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """There is only one."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """vLLM has already seeded the CPU's generator."""
